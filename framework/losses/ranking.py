"""Losses on one score for each answer or document: those of reward models and rerankers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.config import NonNegative, Positive
from framework.core.runtime.device import upload
from framework.losses.base import LOSSES, Loss, LossOutput, Totals


@dataclass(frozen=True)
class RewardScores:
    """The rewards of the chosen and of the rejected answers, and by how much they should differ. Each is (rows,)."""

    chosen: Tensor
    rejected: Tensor
    margins: Tensor


class RewardLoss(Loss):
    """The base of the losses of reward models, which are given `RewardScores`."""


@LOSSES.register_module(module_name="bradley-terry")
class BradleyTerry(RewardLoss):
    """Computes `-log sigmoid(chosen - rejected - margin)`.

    Args:
        center_rewards_coefficient: The weight of `(chosen + rejected) ** 2`, which keeps rewards near 0.
    """

    def __init__(self, center_rewards_coefficient: NonNegative | None = None) -> None:
        self.centring = center_rewards_coefficient or 0.0

    def __call__(self, scores: RewardScores, totals: Totals) -> LossOutput:
        difference = scores.chosen - scores.rejected
        total = scores.chosen + scores.rejected
        losses = -F.logsigmoid(difference - scores.margins) + self.centring * total.square()
        per_row = {"accuracy": difference > 0, "margin": difference, "mean_reward": total / 2}
        metrics = {name: values.detach().sum() / totals.rows for name, values in per_row.items()}
        return LossOutput(losses.sum() / totals.rows, metrics)


@dataclass(frozen=True)
class RankingScores:
    """The score of every document, as (documents,), and for each row the labels of its documents."""

    values: Tensor
    labels: Sequence[Sequence[float]]


class RankingLoss(Loss):
    """The base of the losses of rerankers. Each is the mean of its terms over the global batch.

    Attributes:
        lowest: The label of a document that is not relevant at all, which a row's negatives get.
        highest: The label that a row's positives get.
    """

    lowest: float = 0
    highest: float = 1

    def term_count(self, labels: Sequence[float]) -> int:
        """Return how many terms a row with these labels has."""
        raise NotImplementedError

    def objection(self, labels: Sequence[float]) -> str | None:
        """Return why a row with these labels cannot be trained, or None if it can."""
        return None

    def terms(self, scores: RankingScores) -> Tensor:
        """Return the terms of all rows, in any shape. They are summed, so zeros may pad them."""
        raise NotImplementedError

    def __call__(self, scores: RankingScores, totals: Totals) -> LossOutput:
        return LossOutput(self.terms(scores).sum() / (totals.labels[0] or 1))


@LOSSES.register_module(module_name="pointwise")
class Pointwise(RankingLoss):
    """Computes the binary cross-entropy of each document's score with its label.

    Args:
        pos_weight: The factor on the loss of positives, such as the number of negatives for each.
        score_range: The labels that stand for 0 and for 1.
        average: Whether the loss is the mean over all `documents`, or the mean over `rows` of each one's mean.
    """

    def __init__(
        self,
        pos_weight: Positive = 1.0,
        score_range: tuple[float, float] = (0, 1),
        average: Literal["documents", "rows"] = "documents",
    ) -> None:
        if score_range[0] >= score_range[1]:
            raise ValueError("score_range should be the lowest label and then the highest.")
        self.pos_weight = pos_weight
        self.lowest, self.highest = score_range
        self.average = average

    def term_count(self, labels: Sequence[float]) -> int:
        return 1 if self.average == "rows" else len(labels)

    def objection(self, labels: Sequence[float]) -> str | None:
        for label in labels:
            if not self.lowest <= label <= self.highest:
                return (
                    f"its label {label:g} is outside {self.lowest:g} to {self.highest:g}. Set train.loss.score_range."
                )
        return None

    def terms(self, scores: RankingScores) -> Tensor:
        labels = (np.concatenate(scores.labels) - self.lowest) / (self.highest - self.lowest)
        targets = upload(labels.astype(np.float32), scores.values.device)
        terms = -self.pos_weight * targets * F.logsigmoid(scores.values) - (1 - targets) * F.logsigmoid(-scores.values)
        if self.average == "rows":
            return torch.stack([row.mean() for row in terms.split([len(labels) for labels in scores.labels])])
        return terms


@LOSSES.register_module(module_name="listwise")
class Listwise(RankingLoss):
    """Computes the cross-entropy of picking each document among itself and those of its row with a lower label.

    Args:
        temperature: What the scores are divided by.
    """

    def __init__(self, temperature: Positive = 1.0) -> None:
        self.temperature = temperature

    def term_count(self, labels: Sequence[float]) -> int:
        return len(labels) - list(labels).count(min(labels))

    def terms(self, scores: RankingScores) -> Tensor:
        lists = (scores.values / self.temperature).split([len(labels) for labels in scores.labels])
        values = torch.nn.utils.rnn.pad_sequence(list(lists), batch_first=True)
        labels = np.stack(
            [np.pad(row, (0, values.shape[1] - len(row)), constant_values=np.nan) for row in scores.labels]
        )
        competes = (labels[:, None] < labels[:, :, None]) | np.eye(values.shape[1], dtype=bool)
        # A document with no other below it, or a place of padding, competes with itself alone and gives 0.
        return torch.where(upload(competes, values.device), values[:, None], -torch.inf).logsumexp(2) - values
