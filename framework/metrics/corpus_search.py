"""Searches a corpus whose vectors come a part at a time, so that memory holds only each query's nearest documents."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Found(NamedTuple):
    """What a search has found for each query that has a relevant document.

    Attributes:
        gains: (queries, depth) The relevance of the document at each rank, which is 0 if it has none.
        ideal_gains: (queries, depth) The same for the best possible order.
        relevant_counts: (queries,) The number of relevant documents.
    """

    gains: Tensor
    ideal_gains: Tensor
    relevant_counts: Tensor


class CorpusSearch:
    """Ranks documents by their cosine to each query.

    Args:
        queries: (queries, width) Their vectors.
        searches: For each query, its "id" and the "grades" of its relevant documents by their ids.
        depth: How many ranks are wanted.
    """

    def __init__(self, queries: Tensor, searches: Sequence[Mapping[str, Any]], depth: int) -> None:
        self.queries = F.normalize(queries.float(), dim=1)
        self.searches = searches
        self.depth = depth
        self.ids: list[str] = []
        self.cosines = self.queries.new_empty(len(queries), 0)
        self.nearest = self.cosines.long()

    def add(self, documents: Tensor, ids: Sequence[str]) -> None:
        """Search further documents, whose vectors have the shape (documents, width)."""
        cosines = torch.cat([self.cosines, self.queries @ F.normalize(documents.float(), dim=1).T], 1)
        numbers = torch.arange(len(self.ids), len(self.ids) + len(ids), device=cosines.device)
        # One more is kept, since the query itself may be among them.
        self.cosines, best = cosines.topk(min(self.depth + 1, cosines.shape[1]))
        self.nearest = torch.cat([self.nearest, numbers.expand(len(cosines), -1)], 1).gather(1, best)
        self.ids += ids

    def found(self) -> Found:
        """Return the results. As in BEIR, a document with the query's own id is the query, unless it is relevant."""
        gains = []
        ideal_gains = []
        for search, numbers in zip(self.searches, self.nearest.tolist(), strict=True):
            grades = search["grades"]
            ids = [self.ids[number] for number in numbers]
            gains.append(self._to_depth([grades.get(key, 0.0) for key in ids if key != search["id"] or key in grades]))
            ideal_gains.append(self._to_depth(sorted(grades.values(), reverse=True)))
        counts = [len(search["grades"]) for search in self.searches]
        return Found(*(torch.tensor(values, dtype=torch.float64) for values in (gains, ideal_gains, counts)))

    def _to_depth(self, gains: list[float]) -> list[float]:
        return (gains + [0.0] * self.depth)[: self.depth]
