"""Losses on single answers, each of which is desirable or not."""

from dataclasses import dataclass

import torch
from torch import Tensor

from framework.core.capabilities import Capability, declares
from framework.core.config.checker import Positive
from framework.core.runtime.device import upload
from framework.losses.base import LOSSES, AnswerScores, Loss, LossOutput, Totals


@dataclass(frozen=True)
class UnpairedTotals(Totals):
    desirable: int
    kl: float
    """The global batch's mean log-ratio on mismatched answers, and at least 0."""


class UnpairedLoss(Loss):
    """The mean of `per_row` over the global batch, each row weighted by its class."""

    uses_reference = True
    uses_kl = True

    def __init__(
        self, beta: Positive = 0.1, desirable_weight: Positive = 1.0, undesirable_weight: Positive = 1.0
    ) -> None:
        self.beta, self.desirable_weight, self.undesirable_weight = beta, desirable_weight, undesirable_weight

    def per_row(self, gain: Tensor) -> Tensor:
        """`gain` is the log-ratio less the KL estimate, negated for undesirable rows: more is better."""
        raise NotImplementedError

    @property
    def metric_names(self) -> tuple[str, ...]:
        return "kl", "logps/chosen", "logps/rejected", "rewards/chosen", "rewards/rejected", "rewards/margins"

    @declares(Capability.KNOWN_METRICS)
    def __call__(self, scores: AnswerScores, totals: Totals) -> LossOutput:
        assert isinstance(totals, UnpairedTotals)
        log_ratios, logps = scores.log_ratios[:, 0], scores.logps[:, 0].detach()
        desirable = upload(scores.desirable, logps.device)
        gain = torch.where(desirable, 1, -1) * (log_ratios - totals.kl)
        losses = torch.where(desirable, self.desirable_weight, self.undesirable_weight) * self.per_row(gain)

        metrics = {"kl": logps.new_full((), totals.kl * len(logps) / totals.rows)}
        classes = ("chosen", desirable, totals.desirable), ("rejected", ~desirable, totals.rows - totals.desirable)
        for name, members, count in classes:
            if count:  # A class that the global batch lacks has no mean.
                metrics[f"logps/{name}"] = (logps * members).sum() / count
                metrics[f"rewards/{name}"] = self.beta * (log_ratios.detach() * members).sum() / count
        if 0 < totals.desirable < totals.rows:
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return LossOutput(losses.sum() / totals.rows, metrics)


@LOSSES.register_module(module_name="kto")
class Kto(UnpairedLoss):
    """Kahneman-Tversky optimization (Ethayarajh et al., 2024)."""

    def per_row(self, gain: Tensor) -> Tensor:
        return torch.sigmoid(-self.beta * gain)


@LOSSES.register_module(module_name="apo_zero_unpaired")
class UnpairedApoZero(Kto):
    uses_kl = False
