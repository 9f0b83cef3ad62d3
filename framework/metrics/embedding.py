"""Metrics on text embeddings: cosine statistics, correlation with scores, and retrieval quality."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.config import Count
from framework.core.contracts import checked_metrics
from framework.data import Batch, Example, TextRelations
from framework.metrics.base import METRICS, Metric
from framework.metrics.corpus_search import FOUND_GRADES, Found
from framework.ops import Vectors


class _EmbeddingMetric(Metric):
    """Collects the embeddings of all batches and measures them together, so the batch size changes nothing."""

    reads = "embeddings"

    def __init__(self) -> None:
        self.parts: list[Tensor] = []
        self.rows: list[TextRelations] = []

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        self.parts.append(outputs["embeddings"].float())
        self.rows += [example.targets_of(TextRelations) for example in inputs.examples]

    def suits(self, examples: Sequence[Example]) -> bool:
        return all(example.targets_of(TextRelations).score in (None, 1) for example in examples)

    def _vectors(self) -> Vectors:
        return Vectors.of_rows(torch.cat(self.parts), self.rows)


@METRICS.register_module(module_name="infonce")
class Contrast(_EmbeddingMetric):
    """Reports the mean cosine of a query to its positive and to its negatives, and the mean margin.

    A query's margin is its positive's cosine minus that of its hardest negative. Its negatives are all documents of
    the validation set that do not belong with it.
    """

    directions = MappingProxyType({"mean_pos": "max", "mean_neg": "min", "margin": "max"})

    def evaluate(self) -> dict[str, float]:
        vectors = self._vectors().cut(None)
        relations = vectors.relations
        positive_cosines = (vectors.queries * vectors.positives).sum(1)
        negative_sum = 0.0
        negative_count = 0
        hardest = []
        for rows in relations.chunks():
            cosines = vectors.queries[rows] @ vectors.documents.T
            is_match = relations.matches(rows)[:, relations.documents]
            negative_sum += float(cosines.masked_fill(is_match, 0).sum())
            negative_count += int((~is_match).sum())
            hardest.append(cosines.masked_fill(is_match, -torch.inf).amax(1))
        mean_negative = negative_sum / negative_count if negative_count else np.nan
        margins = positive_cosines - torch.cat(hardest)
        # A query without any negative has an infinite margin, and is left out.
        mean_margin = float(margins[margins.isfinite()].mean())
        return {"mean_pos": float(positive_cosines.mean()), "mean_neg": mean_negative, "margin": mean_margin}


@METRICS.register_module(module_name="paired")
class Correlation(_EmbeddingMetric):
    """Reports the Pearson and Spearman correlations of the pairs' scores with four similarity measures."""

    directions = MappingProxyType({"pearson_*": "max", "spearman_*": "max"})

    def suits(self, examples: Sequence[Example]) -> bool:
        return all(example.targets_of(TextRelations).score is not None for example in examples)

    def evaluate(self) -> dict[str, float]:
        vectors = self._vectors()
        assert vectors.scores is not None
        first = vectors.queries.cpu().double()
        second = vectors.positives.cpu().double()
        scores = vectors.scores.cpu().double()
        similarities = {
            "cosine": F.cosine_similarity(first, second),
            "euclidean": -(first - second).norm(2, dim=1),
            "manhattan": -(first - second).norm(1, dim=1),
            "dot_product": (first * second).sum(1),
        }
        pearson = {f"pearson_{name}": _pearson(one, scores) for name, one in similarities.items()}
        spearman = {f"spearman_{name}": _pearson(_ranks(one), _ranks(scores)) for name, one in similarities.items()}
        return pearson | spearman


def _ranks(values: Tensor) -> Tensor:
    """Return the rank of each value, counted from 1. Tied values get the mean of their ranks."""
    _, inverse, counts = values.unique(return_inverse=True, return_counts=True)
    mean_ranks = counts.cumsum(0) - (counts - 1).double() / 2
    return mean_ranks[inverse]


def _pearson(x: Tensor, y: Tensor) -> float:
    x = x - x.mean()
    y = y - y.mean()
    return float(x @ y / (x.norm() * y.norm()))


@METRICS.register_module(module_name="retrieval")
class Retrieval(_EmbeddingMetric):
    """Reports recall, accuracy, MRR and nDCG for a search of the validation set's documents by cosine.

    Each distinct query searches the distinct documents, leaving out its own text. The relevant documents are the
    positives of all rows with the same query or class. In a set with a corpus of its own, as BEIR's folders have, the
    queries search all of that, and a document's grade is its gain in nDCG.

    Args:
        k: The rank, or ranks, at which recall and accuracy are measured. MRR and nDCG use the largest.
    """

    directions = MappingProxyType(dict.fromkeys(("recall@*", "accuracy@*", "mrr@*", "ndcg@*"), "max"))

    def __init__(self, k: Count | list[Count] = [1, 5, 10]) -> None:  # noqa: B006
        super().__init__()
        self.depths = sorted(set(k if isinstance(k, list) else [k]))
        self.found_grades: list[Tensor] = []
        self.judged_grades: list[list[float]] = []
        if not self.depths:
            raise ValueError("k is empty. Give the ranks at which to measure, such as [1, 10].")

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        super().add(outputs, inputs)
        if FOUND_GRADES in outputs:
            self.found_grades.append(outputs[FOUND_GRADES][outputs["embeddings"].shape[1]][:, : self.depths[-1]])
            self.judged_grades += [list(row.extras["search"]["grades"].values()) for row in inputs.examples]

    def evaluate(self) -> dict[str, float]:
        if self.found_grades:
            found = Found.among(torch.cat(self.found_grades), self.judged_grades)
        else:
            found = self._search(self._vectors().cut(None))
        hits = (found.gains > 0).double()
        ranks = torch.arange(1, hits.shape[1] + 1)
        discounts = 1 / (ranks + 1.0).log2()

        per_query = {
            **{f"recall@{k}": hits[:, :k].sum(1) / found.relevant_counts for k in self.depths},
            **{f"accuracy@{k}": hits[:, :k].amax(1) for k in self.depths},
            f"mrr@{self.depths[-1]}": (hits / ranks).amax(1),
            f"ndcg@{self.depths[-1]}": (found.gains * discounts).sum(1) / (found.ideal_gains * discounts).sum(1),
        }
        return {name: float(values.mean()) for name, values in per_query.items()}

    def _search(self, vectors: Vectors) -> Found:
        """Rank the rows' own documents for each distinct query that has a relevant one."""
        relations = vectors.relations
        corpus = relations.first_of_each(relations.documents)
        documents = vectors.values[corpus]
        depth = min(self.depths[-1], len(corpus))
        chunk_hits = []
        chunk_counts = []
        for rows in relations.chunks():
            is_query_text = relations.identities[relations.queries[rows], None] == relations.identities[corpus]
            relevant = relations.answers(rows)[:, corpus] & ~is_query_text
            cosines = (vectors.queries[rows] @ documents.T).masked_fill(is_query_text, -torch.inf)
            chunk_hits.append(relevant.gather(1, cosines.topk(depth).indices))
            chunk_counts.append(relevant.sum(1))
        distinct_rows = relations.owners[relations.first_of_each(relations.queries)]
        hits = torch.cat(chunk_hits)[distinct_rows].cpu().double()
        num_relevant = torch.cat(chunk_counts)[distinct_rows].cpu().double()
        counts = num_relevant[num_relevant > 0]
        return Found(hits[num_relevant > 0], (torch.arange(depth) < counts[:, None]).double(), counts)


class AtSizes(Metric):
    """Reports a metric on the full embeddings, and on each Matryoshka size under names such as `dim64/name`.

    Args:
        build: Returns a new instance of the metric.
        sizes: The sizes to which the embeddings are truncated, before they are scaled to unit length again.

    Attributes:
        members: The metric's instance for each size. The key None means the full size.
    """

    def __init__(self, build: Callable[[], Metric], sizes: Sequence[int]) -> None:
        self.members = {size: build() for size in (None, *sizes)}
        self.directions = getattr(self.members[None], "directions", {})

    def suits(self, examples: Sequence[Example]) -> bool:
        return self.members[None].suits(examples)

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        for size, metric in self.members.items():
            outputs_at_size = dict(outputs)
            if size:
                outputs_at_size["embeddings"] = F.normalize(outputs["embeddings"][:, :size], dim=1)
            metric.add(outputs_at_size, inputs)

    def evaluate(self) -> dict[str, float]:
        results = {}
        for size, metric in self.members.items():
            for name, value in checked_metrics(metric.evaluate).items():
                results[f"dim{size}/{name}" if size else name] = value
        return results


def search_depth(metric: Metric) -> int:
    """Return how many ranks of a search the metric looks at, which is 0 if it measures no search."""
    inner = metric.members[None] if isinstance(metric, AtSizes) else metric
    return inner.depths[-1] if isinstance(inner, Retrieval) else 0
