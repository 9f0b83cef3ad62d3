"""Holds the embeddings of a batch, and says which of its texts belong together.

Each row has a query, a positive and any number of negatives. Positives and negatives are both called documents. The
batch's texts are numbered in one sequence, row after row, in that order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.runtime.device import upload

# At most this many similarities between a query and a text are in memory at once.
CPU_SCORES = 2**19
ACCELERATOR_SCORES = 2**25


class RelatedTexts(Protocol):
    """What is known of a row's texts. `data.targets.TextRelations` provides and describes it."""

    @property
    def text_hashes(self) -> tuple[int, ...]: ...

    @property
    def score(self) -> float | None: ...

    @property
    def category(self) -> str | None: ...


class Relations:
    """Says where each row's texts are in the batch, and which texts are equal or share a class.

    Args:
        keys: For each row, a number for each of its texts. Equal texts have the same number.
        classes: Each row's class, or None if it has none.
        device: The device for the index tensors.

    Attributes:
        queries: (rows,) The index of each row's query among the texts.
        positives: (rows,) The index of each row's positive.
        documents: (documents,) The indices of all positives and negatives.
        owners: (texts,) The row that each text comes from.
        identities: (texts,) An id below `distinct`, which equal texts share.
        distinct: The number of different texts.
        groups: (rows,) The first row with each row's class. For a row without a class, that is the row itself.
    """

    def __init__(self, keys: Sequence[Sequence[int]], classes: Sequence[str | None], device: torch.device) -> None:
        text_counts = np.array([len(row) for row in keys])
        queries = text_counts.cumsum() - text_counts
        distinct_keys, identities = np.unique([key for row in keys for key in row], return_inverse=True)
        first_rows: dict[str, int] = {}
        groups = [row if name is None else first_rows.setdefault(name, row) for row, name in enumerate(classes)]

        self.queries = upload(queries, device)
        self.positives = self.queries + 1
        self.documents = upload(np.delete(np.arange(text_counts.sum()), queries), device)
        self.owners = upload(np.arange(len(keys)).repeat(text_counts), device)
        self.identities = upload(identities, device)
        self.distinct = len(distinct_keys)
        self.groups = upload(groups, device)

    def chunks(self) -> Iterator[slice]:
        """Split the rows into slices that are small enough to compare with all texts at once."""
        budget = CPU_SCORES if self.queries.device.type == "cpu" else ACCELERATOR_SCORES
        size = max(16, budget // len(self.identities))
        return (slice(start, start + size) for start in range(0, len(self.queries), size))

    def matches(self, rows: slice) -> Tensor:
        """Return a (rows, texts) mask of the texts that belong with each row, and so must not be its negatives.

        Two rows are related if they have the same class, or if a query or positive of one equals a query or positive
        of the other. A text belongs with a row if it equals the query or the positive of a related row.
        """
        sides = self.identities[self.queries], self.identities[self.positives]
        related = self.groups[rows, None] == self.groups
        for side in sides:
            for other_side in sides:
                related |= side[rows, None] == other_side
        return self._texts_of(related, sides)

    def answers(self, rows: slice) -> Tensor:
        """Return a (rows, texts) mask of the texts that equal the positive of a row with the same query or class."""
        query_ids = self.identities[self.queries]
        related = (self.groups[rows, None] == self.groups) | (query_ids[rows, None] == query_ids)
        return self._texts_of(related, [self.identities[self.positives]])

    def first_of_each(self, texts: Tensor) -> Tensor:
        """Return the text indices `texts` without those whose text equals that of an earlier one."""
        _, first = np.unique(self.identities[texts].cpu().numpy(), return_index=True)
        return texts[np.sort(first)]

    def _texts_of(self, related: Tensor, sides: Sequence[Tensor]) -> Tensor:
        """Turn a (rows, all rows) mask of related rows into a (rows, texts) mask.

        Each of `sides` holds one text id per row. A text is marked if any side has its id at a related row.
        """
        found = torch.zeros(self.distinct, len(related), device=related.device)
        weights = related.T.contiguous().float()
        for side in sides:
            found.index_add_(0, side, weights)
        return (found > 0)[self.identities].T


@dataclass(frozen=True)
class Vectors:
    """Holds the embeddings of a batch of rows.

    Attributes:
        values: (texts, width) One embedding per text: each row's query, positive and any negatives in turn.
        relations: Which texts are queries, positives and documents, and which belong together.
        scores: (rows,) How similar each row's first two texts should be, or None unless every row has a score.
    """

    values: Tensor
    relations: Relations
    scores: Tensor | None = None

    @classmethod
    def of_rows(cls, values: Tensor, rows: Sequence[RelatedTexts]) -> Self:
        """Build from `values` (texts, width) and the targets of the rows that those texts belong to."""
        relations = Relations([row.text_hashes for row in rows], [row.category for row in rows], values.device)
        scores = [row.score for row in rows]
        return cls(values, relations, None if None in scores else upload(scores, values.device))

    def cut(self, width: int | None) -> Self:
        """Return the embeddings truncated to `width` (None keeps all entries) and scaled to unit length, in fp32."""
        return replace(self, values=F.normalize(self.values[:, :width].float(), dim=1))

    @cached_property
    def queries(self) -> Tensor:
        """Return each row's query, as (rows, width)."""
        return self.values[self.relations.queries]

    @cached_property
    def positives(self) -> Tensor:
        """Return each row's positive, as (rows, width)."""
        return self.values[self.relations.positives]

    @cached_property
    def documents(self) -> Tensor:
        """Return all positives and negatives, as (documents, width)."""
        return self.values[self.relations.documents]
