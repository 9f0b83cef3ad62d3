"""The metric of rerankers."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, Self

import numpy as np

from framework.config.checker import Count
from framework.metrics.base import METRICS, Metric


@METRICS.register_module(module_name="ranking")
class Ranking(Metric):
    """Reports MRR and nDCG of each query's own documents, sorted by score. Rows with one query count as one list.

    What a label has above that of a negative is the gain of nDCG, and for MRR any gain is relevant. Among equal scores
    the worse document comes first, so that their order in the file earns nothing. A query whose labels are all equal
    is left out.

    Args:
        k: How many of the first documents count.
    """

    reads = "scores"

    def __init__(self, k: Count = 10) -> None:
        self.depth, self.names = k, (f"mrr@{k}", f"ndcg@{k}")
        self.lists: dict[int, list[tuple[float, float]]] = {}

    def add(self, outputs: Mapping[str, Any], inputs: Any) -> None:
        scores = iter(outputs["scores"].tolist())
        for row in inputs.examples:
            self.lists.setdefault(row.targets.text_hashes[0], []).extend(
                (next(scores), gain) for gain in row.extras["gains"]
            )

    def merge(self, other: Self) -> None:
        for query, documents in other.lists.items():
            self.lists.setdefault(query, []).extend(documents)

    def evaluate(self) -> dict[str, float]:
        results = []
        for documents in self.lists.values():
            gains = np.array([label for _, label in sorted(documents, key=lambda pair: (-pair[0], pair[1]))]).clip(0)
            if np.ptp(gains) > 0:
                top, ideal = gains[: self.depth], np.sort(gains)[::-1][: self.depth]
                ranks = np.arange(1, len(top) + 1)
                discounts = 1 / np.log2(ranks + 1)
                results.append((((top > 0) / ranks).max(), top @ discounts / (ideal @ discounts)))
        means = map(fmean, zip(*results, strict=True)) if results else (np.nan, np.nan)
        return dict(zip(self.names, means, strict=True))
