"""How well the vectors of a validation set find and rank its texts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.config.checker import Count
from framework.metrics.base import METRICS, Metric
from framework.ops.vectors import Vectors


class _OverWholeSet(Metric):
    """Every query meets the texts of all rows, so the batch size changes nothing."""

    reads = "embeddings"

    def __init__(self) -> None:
        self.parts: list[Tensor] = []
        self.rows: list[Any] = []

    def add(self, outputs: Mapping[str, Any], inputs: Any) -> None:
        self.parts.append(outputs["embeddings"].float())
        self.rows += inputs.examples

    def merge(self, other: Self) -> None:
        self.parts += other.parts
        self.rows += other.rows

    def suits(self, examples: Sequence[Any]) -> bool:
        return all(example.score in (None, 1) for example in examples)

    def evaluate(self) -> dict[str, float]:
        return dict(zip(self.names, self.measure(Vectors.of_rows(torch.cat(self.parts), self.rows)), strict=True))

    def measure(self, vectors: Vectors) -> list[float]:
        raise NotImplementedError


@METRICS.register_module(module_name="infonce")
class Contrast(_OverWholeSet):
    """The mean cosine of a query to its positive and to its negatives, and the first's lead over the hardest."""

    names = ("mean_pos", "mean_neg", "margin")

    def measure(self, vectors: Vectors) -> list[float]:
        vectors, relations = vectors.cut(None), vectors.relations
        own = (vectors.queries * vectors.positives).sum(1)
        total, count, hardest = 0.0, 0, []
        for rows in relations.chunks():
            cosines, masked = (
                vectors.queries[rows] @ vectors.documents.T,
                relations.matches(rows)[:, relations.documents],
            )
            total, count = total + float(cosines.masked_fill(masked, 0).sum()), count + int((~masked).sum())
            hardest.append(cosines.masked_fill(masked, -torch.inf).amax(1))
        leads = own - torch.cat(hardest)
        return [float(own.mean()), total / count if count else np.nan, float(leads[leads.isfinite()].mean())]


@METRICS.register_module(module_name="paired")
class Correlation(_OverWholeSet):
    """How the scores of pairs correlate with four measures of their vectors' nearness."""

    names = tuple(
        f"{kind}_{measure}"
        for kind in ("pearson", "spearman")
        for measure in ("cosine", "euclidean", "manhattan", "dot_product")
    )

    def suits(self, examples: Sequence[Any]) -> bool:
        return all(example.score is not None for example in examples)

    def measure(self, vectors: Vectors) -> list[float]:
        assert vectors.scores is not None
        first, second, scores = (t.cpu().double() for t in (vectors.queries, vectors.positives, vectors.scores))
        distances = ((first - second).norm(order, dim=1) for order in (2, 1))
        nearness = [F.cosine_similarity(first, second), *(-distance for distance in distances), (first * second).sum(1)]
        forms: list[Callable[[Tensor], Tensor]] = [lambda values: values, _ranks]
        return [_correlation(form(values), form(scores)) for form in forms for values in nearness]


def _ranks(values: Tensor) -> Tensor:
    """Ties share the mean of their ranks."""
    _, places, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts - 1).double() / 2)[places]


def _correlation(one: Tensor, other: Tensor) -> float:
    one, other = one - one.mean(), other - other.mean()
    return float(one @ other / (one.norm() * other.norm()))


@METRICS.register_module(module_name="retrieval")
class Retrieval(_OverWholeSet):
    """Each distinct query searches the set's distinct documents by cosine, leaving out its own text.

    The relevant ones are the positives of the rows with that query or its class. MRR and nDCG go down to the last `k`.
    """

    def __init__(self, k: Count | list[Count] = [1, 5, 10]) -> None:  # noqa: B006
        super().__init__()
        self.depths = sorted(set(k if isinstance(k, list) else [k]))
        if not self.depths:
            raise ValueError("k is empty. Give the ranks at which to measure, such as [1, 10].")
        shares = (f"{kind}@{depth}" for kind in ("recall", "accuracy") for depth in self.depths)
        self.names = (*shares, f"mrr@{self.depths[-1]}", f"ndcg@{self.depths[-1]}")

    def measure(self, vectors: Vectors) -> list[float]:
        vectors, relations = vectors.cut(None), vectors.relations
        corpus = relations.first_of_each(relations.documents)
        documents, depth = vectors.values[corpus], min(self.depths[-1], len(corpus))
        hits, counts = [], []
        for rows in relations.chunks():
            is_own = relations.identities[relations.queries[rows], None] == relations.identities[corpus]
            relevant = relations.answers(rows)[:, corpus] & ~is_own
            cosines = (vectors.queries[rows] @ documents.T).masked_fill(is_own, -torch.inf)
            hits.append(relevant.gather(1, cosines.topk(depth).indices))
            counts.append(relevant.sum(1))
        asked = relations.owners[relations.first_of_each(relations.queries)]
        found, wanted = (torch.cat(parts)[asked].cpu().double() for parts in (hits, counts))
        found, wanted = found[wanted > 0], wanted[wanted > 0]
        ranks = torch.arange(1, depth + 1)
        gains = 1 / (ranks + 1.0).log2()
        per_query = [
            *(found[:, :k].sum(1) / wanted for k in self.depths),
            *(found[:, :k].amax(1) for k in self.depths),
            (found / ranks).amax(1),
            (found * gains).sum(1) / ((ranks <= wanted[:, None]) * gains).sum(1),
        ]
        return [float(values.mean()) for values in per_query]


class AtSizes(Metric):
    """A metric of the whole vectors and, as `dim64/name`, of each size of them, cut and normalised."""

    def __init__(self, build: Callable[[], Metric], sizes: Sequence[int]) -> None:
        self.members = {size: build() for size in (None, *sizes)}
        self.whole = self.members[None]
        self.names = tuple(_named(size, name) for size in self.members for name in self.whole.declared_names())

    def suits(self, examples: Sequence[Any]) -> bool:
        return self.whole.suits(examples)

    def add(self, outputs: Mapping[str, Any], inputs: Any) -> None:
        for size, metric in self.members.items():
            cut = {"embeddings": F.normalize(outputs["embeddings"][:, :size], dim=1)} if size else {}
            metric.add({**outputs, **cut}, inputs)

    def merge(self, other: Self) -> None:
        for size, metric in self.members.items():
            metric.merge(other.members[size])

    def evaluate(self) -> dict[str, float]:
        results = ((size, metric.evaluate()) for size, metric in self.members.items())
        return {_named(size, name): value for size, values in results for name, value in values.items()}


def _named(size: int | None, name: str) -> str:
    return f"dim{size}/{name}" if size else name
