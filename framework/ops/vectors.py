"""The vectors of a batch of rows to embed, and which of its texts belong together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.runtime.device import upload

# How many scores of queries against texts are in memory at once.
CPU_SCORES = 2**19
ACCELERATOR_SCORES = 2**25


class Relations:
    """Each row has a query, a positive and any negatives. All texts lie in one sequence, row after row.

    `keys` has a number for each text of each row, which equal texts share. `classes` has a row's class, or None.
    """

    def __init__(self, keys: Sequence[Sequence[int]], classes: Sequence[str | None], device: torch.device) -> None:
        counts = np.array([len(row) for row in keys])
        distinct, identities = np.unique([key for row in keys for key in row], return_inverse=True)
        numbers: dict[str | int, int] = {}
        groups = [numbers.setdefault(row if name is None else name, len(numbers)) for row, name in enumerate(classes)]
        queries = counts.cumsum() - counts
        arrays = (
            identities,
            groups,
            queries,
            np.delete(np.arange(counts.sum()), queries),
            np.arange(len(keys)).repeat(counts),
        )
        self.identities, self.groups, self.queries, self.documents, self.owners = (
            upload(array, device) for array in arrays
        )
        self.positives = self.queries + 1
        self.distinct = len(distinct)

    def chunks(self) -> Iterator[slice]:
        """Runs of rows, short enough to score against all texts."""
        budget = CPU_SCORES if self.queries.device.type == "cpu" else ACCELERATOR_SCORES
        size = max(16, budget // len(self.identities))
        return (slice(first, first + size) for first in range(0, len(self.queries), size))

    def matches(self, rows: slice) -> Tensor:
        """(rows, texts): which texts belong with each row's query and positive, and so are no negatives of theirs.

        Those are the texts that equal the query or positive of a row that shares one of the two, or its class.
        """
        sides = self.identities[self.queries], self.identities[self.positives]
        related = self.groups[rows, None] == self.groups
        for ours in sides:
            for theirs in sides:
                related |= ours[rows, None] == theirs
        return self._texts_of(related, sides)

    def answers(self, rows: slice) -> Tensor:
        """(rows, texts): which texts equal the positive of a row with the same query or class."""
        asked = self.identities[self.queries]
        related = (self.groups[rows, None] == self.groups) | (asked[rows, None] == asked)
        return self._texts_of(related, [self.identities[self.positives]])

    def first_of_each(self, texts: Tensor) -> Tensor:
        """`texts` without those that equal an earlier one."""
        _, first = np.unique(self.identities[texts].cpu().numpy(), return_index=True)
        return texts[np.sort(first)]

    def _texts_of(self, related: Tensor, sides: Sequence[Tensor]) -> Tensor:
        found = torch.zeros(self.distinct, len(related), device=related.device)
        weights = related.T.contiguous().float()
        for side in sides:
            found.index_add_(0, side, weights)
        return (found > 0)[self.identities].T


@dataclass(frozen=True)
class Vectors:
    values: Tensor
    """(texts, width)"""
    relations: Relations
    scores: Tensor | None = None
    """How similar each row's first two texts should be."""

    @classmethod
    def of_rows(cls, values: Tensor, rows: Sequence[Any]) -> Self:
        """Each of `rows` has `keys`, a `category` and a `score`."""
        relations = Relations([row.keys for row in rows], [row.category for row in rows], values.device)
        scores = [row.score for row in rows]
        return cls(values, relations, None if None in scores else upload(scores, values.device))

    def cut(self, width: int | None) -> Self:
        """The first `width` entries of each vector, normalised."""
        return replace(self, values=F.normalize(self.values[:, :width].float(), dim=1))

    @cached_property
    def queries(self) -> Tensor:
        return self.values[self.relations.queries]

    @cached_property
    def positives(self) -> Tensor:
        return self.values[self.relations.positives]

    @cached_property
    def documents(self) -> Tensor:
        """Positives and negatives."""
        return self.values[self.relations.documents]
