"""The metric of rerankers."""

from collections.abc import Mapping
from statistics import fmean
from types import MappingProxyType
from typing import Any

import numpy as np

from framework.config import Count
from framework.data import Batch, TextRelations
from framework.metrics.base import METRICS, Metric


@METRICS.register_module(module_name="ranking")
class Ranking(Metric):
    """Reports MRR and nDCG of each query's own documents, sorted by score. Rows with one query count as one list.

    A document's gain is its label minus that of a negative. nDCG adds up the gains, and MRR takes any gain above 0 as
    relevant. Among equal scores the worse document comes first, so that their order in the file earns nothing. A
    query whose labels are all equal is left out.

    Args:
        k: How many of the first documents count.
    """

    directions = MappingProxyType({"mrr@*": "max", "ndcg@*": "max"})
    reads = "scores"

    def __init__(self, k: Count = 10) -> None:
        self.depth = k
        self.lists: dict[int, list[tuple[float, float]]] = {}

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        scores = iter(outputs["scores"].tolist())
        for row in inputs.examples:
            documents = self.lists.setdefault(row.targets_of(TextRelations).text_hashes[0], [])
            documents += [(next(scores), gain) for gain in row.extras["gains"]]

    def evaluate(self) -> dict[str, float]:
        reciprocal_ranks = []
        ndcgs = []
        for documents in self.lists.values():
            gains = np.array([gain for _, gain in sorted(documents, key=lambda pair: (-pair[0], pair[1]))]).clip(0)
            if np.ptp(gains) > 0:
                top = gains[: self.depth]
                ideal = np.sort(gains)[::-1][: self.depth]
                ranks = np.arange(1, len(top) + 1)
                discounts = 1 / np.log2(ranks + 1)
                reciprocal_ranks.append(((top > 0) / ranks).max())
                ndcgs.append(top @ discounts / (ideal @ discounts))
        return {
            f"mrr@{self.depth}": fmean(reciprocal_ranks or [np.nan]),
            f"ndcg@{self.depth}": fmean(ndcgs or [np.nan]),
        }
