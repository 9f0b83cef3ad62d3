"""Searches a corpus whose vectors come a part at a time, so that memory holds only each query's nearest documents."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

FOUND_GRADES = "found_grades"
"""The output of evaluation that has `CorpusSearch.found_grades` for each width of the vectors."""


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

    @classmethod
    def among(cls, gains: Tensor, judged: Sequence[Sequence[float]]) -> Self:
        """Return the results of queries that have found `gains`, given the grades of all their relevant documents."""
        ideal_gains = _table([sorted(grades, reverse=True) for grades in judged], gains.shape[1])
        return cls(gains, ideal_gains, torch.tensor(list(map(len, judged)), dtype=torch.float64))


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
        self.query_numbers = {search["id"]: number for number, search in enumerate(searches)}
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

    def found_grades(self, query_ids: Sequence[str]) -> Tensor:
        """Return the grade of the document at each rank, of shape (queries, depth).

        As in BEIR, a document with the query's own id is the query and takes no rank, unless it is relevant.
        """
        numbers = [self.query_numbers[query_id] for query_id in query_ids]
        found = []
        for number, nearest in zip(numbers, self.nearest[numbers].tolist(), strict=True):
            search = self.searches[number]
            grades = search["grades"]
            ids = [self.ids[index] for index in nearest]
            found.append([grades.get(key, 0.0) for key in ids if key != search["id"] or key in grades])
        return _table(found, self.depth)


def _table(rows: Sequence[list[float]], width: int) -> Tensor:
    """Return the rows cut to `width`, or filled up with zeros."""
    return torch.tensor([(row + [0.0] * width)[:width] for row in rows], dtype=torch.float64)
