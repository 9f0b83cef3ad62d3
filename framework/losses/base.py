"""The base class of all losses, and the records that a loss takes and returns.

A global batch may be split into micro-batches. Each one divides its sums by the counts of the global batch, and the
result is called its share. The shares add up to the global batch's mean, however the batch was split.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from framework.core import Registry
from framework.core.contracts import broken_contract
from framework.core.runtime.device import upload

LOSSES = Registry("LOSSES")


@dataclass(frozen=True)
class AnswerScores:
    """Holds the log-probability of every label in a micro-batch. A label is a token that is trained on.

    All rows have the same number of answers: two (chosen, then rejected) for preference losses, and otherwise one.

    Attributes:
        token_logps: (labels,) The policy's log-probabilities, ordered by row and then by answer.
        label_counts: The number of labels in each answer, indexed as `[row][answer]`.
        reference_token_logps: (labels,) The reference model's log-probabilities, if the loss uses a reference.
        desirable: Whether each row's answer is desirable, if the rows are marked so, as in KTO.
        weights: (labels,) The weight of each label, or None if all are 1. `lengths`, `logps` and `log_ratios` are
            weighted sums.
    """

    token_logps: Tensor
    label_counts: list[list[int]]
    reference_token_logps: Tensor | None = None
    desirable: list[bool] | None = None
    weights: Tensor | None = None

    def weighted(self, factors: Tensor) -> "AnswerScores":
        """Return a copy with the policy's and the reference's log-probabilities multiplied by `factors` (labels,)."""
        reference = None if self.reference_token_logps is None else self.reference_token_logps * factors
        return replace(self, token_logps=self.token_logps * factors, reference_token_logps=reference)

    def times_weights(self, values: Tensor) -> Tensor:
        """Multiply `values` (labels,) by the labels' `weights`."""
        return values if self.weights is None else values * self.weights

    def per_answer(self, values: Tensor) -> Tensor:
        """Sum `values` (labels,) times their `weights` over each answer, and return (rows, answers)."""
        parts = self.times_weights(values).split([count for row in self.label_counts for count in row])
        return torch.stack([part.sum() for part in parts]).view(len(self.label_counts), -1)

    @cached_property
    def lengths(self) -> Tensor:
        """Return the number of labels in each answer, as (rows, answers)."""
        if self.weights is not None:
            return self.per_answer(torch.ones_like(self.weights))
        return upload(self.label_counts, self.token_logps.device)

    @cached_property
    def logps(self) -> Tensor:
        """Return the policy's log-probability of each answer, as (rows, answers)."""
        return self.per_answer(self.token_logps)

    @cached_property
    def log_ratios(self) -> Tensor:
        """Return the policy's log-probability of each answer minus the reference's, as (rows, answers)."""
        assert self.reference_token_logps is not None, "this loss must set `uses_reference`"
        # Subtracting before summing keeps the digits that the difference of two large sums would lose.
        return self.per_answer(self.token_logps - self.reference_token_logps)


@dataclass(frozen=True)
class Totals:
    """Holds the counts of the global batch, by which every micro-batch divides its sums.

    Each row and label counts with its weight, so a count need not be whole.

    Attributes:
        rows: The number of rows.
        labels: The number of labels in all first answers, in all second answers, and so on.
    """

    rows: float
    labels: tuple[float, ...]


@dataclass(frozen=True)
class LossOutput:
    """Holds one micro-batch's share of the loss and of each metric.

    Attributes:
        loss: The scalar to differentiate.
        metrics: Scalars to log, by name. Like the loss, each is summed over the micro-batches.
    """

    loss: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)

    def detached(self) -> "LossOutput":
        """Return a copy that does not keep the autograd graph alive."""
        return LossOutput(self.loss.detach(), {name: value.detach() for name, value in self.metrics.items()})


def checked_share(method: Callable[..., object], *arguments: object) -> LossOutput:
    """Return `method(*arguments)`, or raise a UserError unless that is a `LossOutput` of single numbers."""
    result = method(*arguments)
    if not isinstance(result, LossOutput):
        raise broken_contract(method, result, "a LossOutput, such as LossOutput(losses.sum() / totals.rows)")
    for name, value in {"loss": result.loss, **result.metrics}.items():
        if not (isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)):
            raise broken_contract(method, value, f"its '{name}' as a tensor of shape ()", " Divide its sum by a total.")
    return result


class Loss:
    """The base class of all losses. The keys of `train.loss` are passed to a subclass's constructor.

    A new loss usually extends `LikelihoodLoss`, `PreferenceLoss`, `UnpairedLoss`, `EmbeddingLoss` or `PairedLoss`,
    and overrides one small method.

    Attributes:
        uses_reference: Whether the loss needs the reference model's log-probabilities.
        couples_rows: Whether a row's loss depends on other rows. Such a loss is always given the whole global batch.
        default_metrics: The metrics to evaluate if the config names none. None leaves the choice to the objective.
    """

    uses_reference = False
    couples_rows = False
    default_metrics: tuple[str, ...] | None = None

    @property
    def is_sum_of_outputs(self) -> bool:
        """Return whether the loss is a constant times the sum of the model's outputs.

        If so, its gradient is known before the forward pass, and the head never computes a logit twice.
        """
        return False

    def __call__(self, scores: Any, totals: Totals) -> LossOutput:
        """Compute one micro-batch's share of the loss and of its metrics.

        Args:
            scores: The model's outputs, in the record of the objective: `AnswerScores` from a language model,
                `Vectors` from an embedding model, `RewardScores` from a reward model, `RankingScores` from a reranker.
            totals: The counts of the global batch.
        """
        raise NotImplementedError
