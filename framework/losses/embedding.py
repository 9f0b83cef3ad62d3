"""Losses on text embeddings: InfoNCE for queries with documents, and several for pairs of texts with a score."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from framework.config import Count, NonNegative, Positive
from framework.core import ConfigError
from framework.core.contracts import checked_call
from framework.losses.base import LOSSES, Loss, LossOutput, Totals
from framework.ops.vectors import Relations, Vectors

Sizes = dict[str, NonNegative] | list[int]


class EmbeddingLoss(Loss):
    """Sums `at_size` over the embedding sizes of `mrl_dims`, each times its weight.

    Args:
        mrl_dims: The sizes for Matryoshka representation learning (Kusupati et al., 2022), as a mapping from size
            to weight, or as a list if all weigh 1. By default only the full embedding is trained.

    Attributes:
        sizes: The weight of each size, from the largest size to the smallest. It is empty without `mrl_dims`.
    """

    couples_rows = True

    def __init__(self, mrl_dims: Sizes | None = None) -> None:
        weights = mrl_dims if isinstance(mrl_dims, Mapping) else {str(size): 1.0 for size in mrl_dims or []}
        for size in weights:
            if not str(size).isdecimal() or int(size) < 1:
                raise ConfigError(f'train.loss.mrl_dims: {size!r} is not a size. Write it as {{"256": 1, "64": 0.5}}.')
        if mrl_dims is not None and not any(weights.values()):
            raise ConfigError("train.loss.mrl_dims: no size has a weight above 0. Give one, or remove this key.")
        self.sizes = dict(sorted(((int(size), weight) for size, weight in weights.items()), reverse=True))

    def at_size(self, vectors: Vectors) -> Tensor:
        """Compute the loss of the global batch at one embedding size.

        Args:
            vectors: The embeddings, truncated to that size and scaled to unit length. `queries` and `positives` are
                (rows, size), and `documents`, which holds the positives and the negatives, is (documents, size).

        Returns:
            A scalar, already reduced over the rows.
        """
        raise NotImplementedError

    def objection(self, texts: int, score: float | None) -> str | None:
        """Check whether this loss can use a row.

        Args:
            texts: The number of texts in the row: its query, its positive and any negatives.
            score: The row's score, if it has one.

        Returns:
            None if it can, and otherwise a message that gives the reason and the fix.
        """
        return None

    def __call__(self, scores: Vectors, totals: Totals) -> LossOutput:
        sizes = self.sizes.items() or [(None, 1.0)]
        losses = [weight * checked_call(self.at_size, (), "the mean loss", scores.cut(size)) for size, weight in sizes]
        return LossOutput(torch.stack(losses).sum())


@LOSSES.register_module(module_name="infonce")
class InfoNce(EmbeddingLoss):
    """InfoNCE has each query pick its positive from all documents of the global batch.

    A row's loss is `-log softmax(cosines / temperature)[positive]`. Texts that belong with the row, by being equal to
    its own or by their class, are never among its negatives: see `Relations.matches`.

    Args:
        temperature: The divisor that turns cosines into logits.
        false_negative_margin: If given, a negative whose cosine to the query exceeds the positive's by more than this
            is left out.
        query_query: Whether the other queries are negatives too.
        document_document: Whether the positive's cosines to the documents of other rows are negatives too.
        mrl_dims: See `EmbeddingLoss`.
        pool_size: If given, the batch is cut into pools of this many rows, and a row's negatives come from its own.
    """

    def __init__(
        self,
        temperature: Positive = 0.05,
        false_negative_margin: float | None = None,
        query_query: bool = False,
        document_document: bool = False,
        mrl_dims: Sizes | None = None,
        pool_size: Count | None = None,
    ) -> None:
        super().__init__(mrl_dims)
        self.temperature = temperature
        self.margin = false_negative_margin
        self.query_query = query_query
        self.document_document = document_document
        self.pool_size = pool_size

    def objection(self, texts: int, score: float | None) -> str | None:
        if self.pool_size == 1 and texts == 2:
            return "it has no negatives, and is alone in its pool. Give it some, or raise train.loss.pool_size."
        if score in (None, 1):
            return None
        return (
            f"its score is {score:g}, and infonce takes every pair for a match. Set train.loss.type to cosent or "
            'cosine_similarity, or, if that number is a class, dataset.columns={"category": "label"}.'
        )

    def at_size(self, vectors: Vectors) -> Tensor:
        chunks = list(vectors.relations.chunks())
        chunk_loss: Callable[..., Tensor] = self._chunk_loss
        if len(chunks) > 1 and vectors.values.requires_grad:
            # Recomputing each chunk's cosines in backward keeps only one chunk's in memory at a time.
            chunk_loss = partial(checkpoint, self._chunk_loss, use_reentrant=False)
        # The embeddings are gathered here, since `checkpoint` must record the same operations each time it runs.
        embeddings = vectors.queries, vectors.positives, vectors.documents
        losses = [chunk_loss(vectors.relations, rows, *embeddings) for rows in chunks]
        return torch.stack(losses).sum() / len(vectors.queries)

    def _chunk_loss(
        self, relations: Relations, rows: slice, queries: Tensor, positives: Tensor, documents: Tensor
    ) -> Tensor:
        """Return the summed loss of `rows`, given the embeddings of the whole batch."""
        matches = relations.matches(rows)
        if self.pool_size is not None:
            pools = relations.owners // self.pool_size
            matches = matches | (pools[relations.queries[rows], None] != pools)
        matching_documents = matches[:, relations.documents]
        positive_cosines = (queries[rows] * positives[rows]).sum(1, keepdim=True)

        # Each block holds cosines (rows, candidates), and a mask of the candidates that are not negatives.
        blocks = [(queries[rows] @ documents.T, matching_documents)]
        if self.query_query:
            blocks.append((queries[rows] @ queries.T, matches[:, relations.queries]))
        if self.margin is not None:
            blocks = [(cosines, mask | (cosines > positive_cosines + self.margin)) for cosines, mask in blocks]
        if self.document_document:
            same_row = relations.owners[relations.queries[rows], None] == relations.owners[relations.documents]
            blocks.append((positives[rows] @ documents.T, matching_documents | same_row))

        negative_cosines = (cosines.masked_fill(mask, -math.inf) for cosines, mask in blocks)
        logits = torch.cat([positive_cosines, *negative_cosines], dim=1) / self.temperature
        return -logits.log_softmax(1)[:, 0].sum()


class PairedLoss(EmbeddingLoss):
    """The base class of losses on pairs of texts, each with a score that says how similar the two are.

    Args:
        score_range: The scores that are mapped to 0 and to 1, such as (0, 5). By default scores are used as given.
        mrl_dims: See `EmbeddingLoss`.

    Attributes:
        score_limits: The lowest and the highest score that the loss accepts when no `score_range` is given.
        is_binary: Whether every score must be exactly the lowest or the highest.
    """

    default_metrics = ("paired",)
    score_limits = (-math.inf, math.inf)
    is_binary = False

    def __init__(self, score_range: tuple[float, float] | None = None, mrl_dims: Sizes | None = None) -> None:
        super().__init__(mrl_dims)
        if score_range is not None and score_range[0] >= score_range[1]:
            raise ConfigError("train.loss.score_range: give the lowest score and then the highest, as in [0, 5].")
        self.score_range = score_range

    def of_cosines(self, cosines: Tensor, scores: Tensor) -> Tensor:
        """Compute the loss of the global batch.

        Args:
            cosines: (pairs,) The cosine similarity of each pair's two embeddings.
            scores: (pairs,) The target scores, rescaled by `score_range`.

        Returns:
            A scalar, already reduced over the pairs.
        """
        raise NotImplementedError

    def objection(self, texts: int, score: float | None) -> str | None:
        if score is None:
            return "it has no score, which this loss needs. Add one, or set train.loss.type to infonce."
        if texts > 2:
            return "it has negatives, which this loss would not use. Give each a row with its own score."
        low, high = self.score_range or self.score_limits
        if self.is_binary and score not in (low, high):
            return f"its score is {score:g}, and this loss takes {low:g} or {high:g} only. Use cosent for graded ones."
        if not low <= score <= high:
            return (
                f"its score is {score:g}, outside {low:g} to {high:g}. To rescale the scores, give their scale, as in "
                "train.loss.score_range=[0,5]."
            )
        return None

    def at_size(self, vectors: Vectors) -> Tensor:
        assert vectors.scores is not None
        low, high = self.score_range or (0, 1)
        cosines = (vectors.queries * vectors.positives).sum(1)
        return self.of_cosines(cosines, (vectors.scores - low) / (high - low))


@LOSSES.register_module(module_name="cosine_similarity")
class CosineSimilarity(PairedLoss):
    """Computes the mean squared error between each pair's cosine and its score."""

    score_limits = (-1, 1)

    def of_cosines(self, cosines: Tensor, scores: Tensor) -> Tensor:
        return (cosines - scores).square().mean()


@LOSSES.register_module(module_name="contrastive")
class Contrastive(PairedLoss):
    """Pulls matching pairs together, and pushes the others `margin` apart (Hadsell et al., 2006).

    With the cosine distance `d`, a pair's loss is `(score * d**2 + (1 - score) * relu(margin - d)**2) / 2`.
    """

    score_limits = (0, 1)

    def __init__(
        self, margin: Positive = 0.5, score_range: tuple[float, float] | None = None, mrl_dims: Sizes | None = None
    ) -> None:
        super().__init__(score_range, mrl_dims)
        self.margin = margin

    def terms(self, cosines: Tensor, scores: Tensor) -> Tensor:
        """Return twice the loss of each pair, as (pairs,)."""
        return scores * (1 - cosines).square() + (1 - scores) * (self.margin - (1 - cosines)).relu().square()

    def of_cosines(self, cosines: Tensor, scores: Tensor) -> Tensor:
        return self.terms(cosines, scores).mean() / 2


@LOSSES.register_module(module_name="online_contrastive")
class OnlineContrastive(Contrastive):
    """Sums the contrastive loss over the hard pairs only.

    A match is hard if some non-match has a higher cosine, and a non-match if some match has a lower one. In a batch
    with only one of the two classes, that class's mean cosine is the threshold.
    """

    is_binary = True

    def of_cosines(self, cosines: Tensor, scores: Tensor) -> Tensor:
        # Selecting by a mask would make the host wait for the number of matches.
        is_match = scores > 0.5
        values = cosines.detach()
        highest_non_match = values.masked_fill(is_match, -math.inf).max()
        lowest_match = values.masked_fill(~is_match, math.inf).min()
        match_threshold = torch.where(is_match.all(), values.mean(), highest_non_match)
        non_match_threshold = torch.where(is_match.any(), lowest_match, values.mean())
        is_hard = torch.where(is_match, cosines < match_threshold, cosines > non_match_threshold)
        return (self.terms(cosines, scores) * is_hard).sum()


@LOSSES.register_module(module_name="cosent")
class CoSent(PairedLoss):
    """CoSENT ranks the pairs' cosines in the order of their scores (Su, 2022).

    The loss is `log(1 + sum(exp((cos[i] - cos[j]) / temperature)))`, over all i and j with `score[i] < score[j]`.
    """

    def __init__(
        self,
        temperature: Positive = 0.05,
        score_range: tuple[float, float] | None = None,
        mrl_dims: Sizes | None = None,
    ) -> None:
        super().__init__(score_range, mrl_dims)
        self.temperature = temperature

    def of_cosines(self, cosines: Tensor, scores: Tensor) -> Tensor:
        # After sorting, the pairs with a lower score are a prefix, so a cumulative sum replaces the (i, j) matrix.
        scores, order = scores.sort()
        logits = cosines[order] / self.temperature
        num_lower = torch.searchsorted(scores, scores)
        terms = (_log_cumulative_sum_exp(logits)[num_lower - 1] - logits).masked_fill(num_lower == 0, -math.inf)
        return torch.cat([logits.new_zeros(1), terms]).logsumexp(0)


def _log_cumulative_sum_exp(values: Tensor) -> Tensor:
    """Return `values.logcumsumexp(0)`, which Ascend has no kernel for. Each round doubles the span of every sum."""
    span = 1
    while span < len(values):
        values = torch.cat([values[:span], torch.logaddexp(values[span:], values[:-span])])
        span *= 2
    return values
