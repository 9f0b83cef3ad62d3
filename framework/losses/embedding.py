"""Losses on the vectors of texts."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from framework.core.capabilities import Capability, declares
from framework.core.config.checker import NonNegative, Positive
from framework.core.errors import ConfigError
from framework.losses.base import LOSSES, Loss, LossOutput, Totals
from framework.ops.vectors import Vectors

Sizes = dict[str, NonNegative] | list[int]


class EmbeddingLoss(Loss):
    """The sum of `at_size` over the sizes of `mrl_dims`, each times its weight (Kusupati et al., 2022)."""

    couples_rows = True

    def __init__(self, mrl_dims: Sizes | None = None) -> None:
        given = mrl_dims if isinstance(mrl_dims, Mapping) else dict.fromkeys(map(str, mrl_dims or []), 1.0)
        if odd := [size for size in given if not str(size).isdecimal() or int(size) < 1]:
            raise ConfigError(f'train.loss.mrl_dims: {odd[0]!r} is not a size. Write it as {{"256": 1, "64": 0.5}}.')
        if mrl_dims is not None and not any(given.values()):
            raise ConfigError("train.loss.mrl_dims: no size has a weight above 0. Give one, or remove this key.")
        self.sizes = dict(sorted(((int(size), weight) for size, weight in given.items()), reverse=True))

    def at_size(self, vectors: Vectors) -> Tensor:
        """The loss of the global batch, whose vectors have been cut and normalised."""
        raise NotImplementedError

    def objection(self, texts: int, score: float | None) -> str | None:
        """Why this loss cannot take a row with that many texts and that score, and the fix."""
        return None

    @declares(Capability.KNOWN_METRICS)
    def __call__(self, scores: Vectors, totals: Totals) -> LossOutput:
        sizes = self.sizes.items() or [(None, 1.0)]
        return LossOutput(torch.stack([weight * self.at_size(scores.cut(size)) for size, weight in sizes]).sum())


@LOSSES.register_module(module_name="infonce")
class InfoNce(EmbeddingLoss):
    """Each query picks its positive from all documents of the global batch.

    With `false_negative_margin`, a negative that beats the positive's cosine by more than that is left out.
    `query_query` adds the other queries as negatives, and `document_document` the positive's cosines to the
    documents of other rows.
    """

    def __init__(
        self,
        temperature: Positive = 0.05,
        false_negative_margin: float | None = None,
        query_query: bool = False,
        document_document: bool = False,
        mrl_dims: Sizes | None = None,
    ) -> None:
        super().__init__(mrl_dims)
        self.temperature, self.margin = temperature, false_negative_margin
        self.query_query, self.document_document = query_query, document_document

    def objection(self, texts: int, score: float | None) -> str | None:
        if score in (None, 1):
            return None
        return (
            f"its score is {score:g}, and infonce takes every pair for a match. Set train.loss.type to cosent or "
            'cosine_similarity, or, if that number is a class, dataset.columns={"category": "label"}.'
        )

    def at_size(self, vectors: Vectors) -> Tensor:
        chunks = list(vectors.relations.chunks())
        # With several chunks, each one's scores are computed again in backward instead of being kept.
        again = len(chunks) > 1 and vectors.values.requires_grad
        summed = partial(checkpoint, self._summed, use_reentrant=False) if again else self._summed
        tensors = vectors.queries, vectors.positives, vectors.documents
        return torch.stack([summed(vectors, rows, *tensors) for rows in chunks]).sum() / len(vectors.queries)

    def _summed(self, vectors: Vectors, rows: slice, queries: Tensor, positives: Tensor, documents: Tensor) -> Tensor:
        relations = vectors.relations
        matches = relations.matches(rows)
        matching_documents = matches[:, relations.documents]
        own = (queries[rows] * positives[rows]).sum(1, keepdim=True)
        blocks = [(queries[rows] @ documents.T, matching_documents)]
        if self.query_query:
            blocks.append((queries[rows] @ queries.T, matches[:, relations.queries]))
        if self.margin is not None:
            blocks = [(cosines, masked | (cosines > own + self.margin)) for cosines, masked in blocks]
        if self.document_document:
            same_row = relations.owners[relations.queries[rows], None] == relations.owners[relations.documents]
            blocks.append((positives[rows] @ documents.T, matching_documents | same_row))
        logits = torch.cat([own, *(cosines.masked_fill(masked, -math.inf) for cosines, masked in blocks)], dim=1)
        return -(logits / self.temperature).log_softmax(1)[:, 0].sum()


class PairedLoss(EmbeddingLoss):
    """A loss on pairs with a score. `score_range` gives the scores that are mapped to 0 and to 1."""

    default_metrics = ("paired",)
    takes = (-math.inf, math.inf)
    """The least and the greatest score that it can use."""
    is_binary = False

    def __init__(self, score_range: tuple[float, float] | None = None, mrl_dims: Sizes | None = None) -> None:
        super().__init__(mrl_dims)
        if score_range is not None and score_range[0] >= score_range[1]:
            raise ConfigError("train.loss.score_range: give the lowest score and then the highest, as in [0, 5].")
        self.score_range = score_range

    def of_cosines(self, cosines: Tensor, scores: Tensor) -> Tensor:
        raise NotImplementedError

    def objection(self, texts: int, score: float | None) -> str | None:
        if score is None:
            return "it has no score, which this loss needs. Add one, or set train.loss.type to infonce."
        if texts > 2:
            return "it has negatives, which this loss would not use. Give each a row with its own score."
        low, high = self.score_range or self.takes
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
        return self.of_cosines((vectors.queries * vectors.positives).sum(1), (vectors.scores - low) / (high - low))


@LOSSES.register_module(module_name="cosine_similarity")
class CosineSimilarity(PairedLoss):
    takes = (-1, 1)

    def of_cosines(self, cosines: Tensor, scores: Tensor) -> Tensor:
        return (cosines - scores).square().mean()


@LOSSES.register_module(module_name="contrastive")
class Contrastive(PairedLoss):
    """Hadsell et al. (2006), on the cosine distance."""

    takes = (0, 1)

    def __init__(
        self, margin: Positive = 0.5, score_range: tuple[float, float] | None = None, mrl_dims: Sizes | None = None
    ) -> None:
        super().__init__(score_range, mrl_dims)
        self.margin = margin

    def terms(self, cosines: Tensor, scores: Tensor) -> Tensor:
        return scores * (1 - cosines).square() + (1 - scores) * (self.margin - (1 - cosines)).relu().square()

    def of_cosines(self, cosines: Tensor, scores: Tensor) -> Tensor:
        return self.terms(cosines, scores).mean() / 2


@LOSSES.register_module(module_name="online_contrastive")
class OnlineContrastive(Contrastive):
    """The sum over the pairs that lie on the wrong side of a pair of the other class, or of their own class's mean."""

    is_binary = True

    def of_cosines(self, cosines: Tensor, scores: Tensor) -> Tensor:
        is_match = scores > 0.5
        matches, others = cosines.detach()[is_match], cosines.detach()[~is_match]
        ceiling = others.max() if len(others) else matches.mean()
        floor = matches.min() if len(matches) else others.mean()
        return (self.terms(cosines, scores) * torch.where(is_match, cosines < ceiling, cosines > floor)).sum()


@LOSSES.register_module(module_name="cosent")
class CoSent(PairedLoss):
    """Su (2022): log(1 + the sum of exp((cos i - cos j) / temperature) over the pairs i that score below pairs j)."""

    def __init__(
        self,
        temperature: Positive = 0.05,
        score_range: tuple[float, float] | None = None,
        mrl_dims: Sizes | None = None,
    ) -> None:
        super().__init__(score_range, mrl_dims)
        self.temperature = temperature

    def of_cosines(self, cosines: Tensor, scores: Tensor) -> Tensor:
        # Sorted by score, the pairs below any one come first, so a running sum stands in for the whole matrix.
        scores, order = scores.sort()
        logits = cosines[order] / self.temperature
        below = torch.searchsorted(scores, scores)
        terms = (logits.logcumsumexp(0)[below - 1] - logits)[below > 0]
        return torch.cat([logits.new_zeros(1), terms]).logsumexp(0)
