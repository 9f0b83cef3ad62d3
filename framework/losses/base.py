"""What a loss is given and what it returns."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from framework.core.registry import Registry
from framework.core.runtime.device import upload

LOSSES = Registry("LOSSES")


@dataclass(frozen=True)
class AnswerScores:
    """The log-probability of every label of a micro-batch, row after row and answer after answer."""

    token_logps: Tensor
    label_counts: list[list[int]]
    reference_token_logps: Tensor | None = None
    desirable: list[bool] | None = None
    """The class of each row, where rows have one."""

    def weighted(self, weights: Tensor) -> "AnswerScores":
        """These scores with each token's, the reference's too, times its weight."""
        reference = None if self.reference_token_logps is None else self.reference_token_logps * weights
        return replace(self, token_logps=self.token_logps * weights, reference_token_logps=reference)

    def per_answer(self, values: Tensor) -> Tensor:
        """Sum one value per token into (rows, answers)."""
        parts = values.split([count for row in self.label_counts for count in row])
        return torch.stack([part.sum() for part in parts]).view(len(self.label_counts), -1)

    @cached_property
    def lengths(self) -> Tensor:
        return upload(self.label_counts, self.token_logps.device)

    @cached_property
    def logps(self) -> Tensor:
        return self.per_answer(self.token_logps)

    @cached_property
    def log_ratios(self) -> Tensor:
        """Policy minus reference. Subtracting before summing keeps the digits that two large sums would lose."""
        assert self.reference_token_logps is not None, "this loss must set `uses_reference`"
        return self.per_answer(self.token_logps - self.reference_token_logps)


@dataclass(frozen=True)
class Totals:
    """The size of the global batch, by which every micro-batch divides its sums."""

    rows: int
    labels: tuple[int, ...]
    """The number of labels in all first answers, in all second answers, and so on."""


@dataclass(frozen=True)
class LossOutput:
    """One micro-batch's share of the loss and of each figure. A global batch's shares add up to its means."""

    loss: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)

    def detached(self) -> "LossOutput":
        return LossOutput(self.loss.detach(), {name: value.detach() for name, value in self.metrics.items()})


class Loss:
    uses_reference = False
    couples_rows = False
    """Whether a row's loss depends on the others'. Such a loss is always given the whole global batch."""

    @property
    def is_sum_of_outputs(self) -> bool:
        """Whether it is one factor times the sum of the model's outputs, so that its gradient is known beforehand."""
        return False

    @property
    def metric_names(self) -> tuple[str, ...]:
        """The figures that it may return."""
        return ()

    def __call__(self, scores: Any, totals: Totals) -> LossOutput:
        raise NotImplementedError
