"""Losses on single answers that are marked as desirable or undesirable, such as KTO."""

from dataclasses import dataclass

import torch
from torch import Tensor

from framework.config import Positive
from framework.core.contracts import checked_call
from framework.core.runtime.device import upload
from framework.losses.base import LOSSES, AnswerScores, Loss, LossOutput, Totals


@dataclass(frozen=True)
class UnpairedTotals(Totals):
    """Holds the counts of the global batch, and its KL estimate.

    Attributes:
        desirable: The number of desirable rows.
        kl: The estimated KL divergence of the policy from the reference: the mean log-ratio of answers that are
            paired with another row's prompt, clamped at 0 from below.
    """

    desirable: float
    kl: float


class UnpairedLoss(Loss):
    """Averages `per_row` over the global batch, with one weight for desirable rows and one for the others.

    Args:
        beta: The factor that turns a log-ratio into a reward.
        desirable_weight: The factor on the loss of each desirable row.
        undesirable_weight: The factor on the loss of each undesirable row.

    Attributes:
        uses_kl: Whether the KL divergence is estimated at each step. If not, it counts as 0.
    """

    uses_reference = True
    uses_kl = True

    def __init__(
        self, beta: Positive = 0.1, desirable_weight: Positive = 1.0, undesirable_weight: Positive = 1.0
    ) -> None:
        self.beta = beta
        self.desirable_weight = desirable_weight
        self.undesirable_weight = undesirable_weight

    def per_row(self, gain: Tensor) -> Tensor:
        """Compute the loss of each row, before its weight is applied.

        Args:
            gain: (rows,) `log_ratio - kl` for a desirable row and `kl - log_ratio` for an undesirable one, so that
                more is always better. It is not multiplied by `beta`.

        Returns:
            (rows,) The losses, not reduced.
        """
        raise NotImplementedError

    def __call__(self, scores: AnswerScores, totals: Totals) -> LossOutput:
        assert isinstance(totals, UnpairedTotals)
        log_ratios = scores.log_ratios[:, 0]
        logps = scores.logps[:, 0].detach()
        desirable = upload(scores.desirable, logps.device)
        gain = torch.where(desirable, 1, -1) * (log_ratios - totals.kl)
        losses = checked_call(self.per_row, gain.shape, "a loss for each row", gain)
        losses = torch.where(desirable, self.desirable_weight, self.undesirable_weight) * losses

        metrics = {"kl": logps.new_full((), totals.kl * len(logps) / totals.rows)}
        classes = [
            ("chosen", desirable, totals.desirable),
            ("rejected", ~desirable, totals.rows - totals.desirable),
        ]
        for name, mask, count in classes:
            if count:  # A class that the global batch lacks has no mean.
                metrics[f"logps/{name}"] = (logps * mask).sum() / count
                metrics[f"rewards/{name}"] = self.beta * (log_ratios.detach() * mask).sum() / count
        if "rewards/chosen" in metrics and "rewards/rejected" in metrics:
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return LossOutput(losses.sum() / totals.rows, metrics)


@LOSSES.register_module(module_name="kto")
class Kto(UnpairedLoss):
    """Kahneman-Tversky optimization (Ethayarajh et al., 2024)."""

    def per_row(self, gain: Tensor) -> Tensor:
        return torch.sigmoid(-self.beta * gain)


@LOSSES.register_module(module_name="apo_zero_unpaired")
class UnpairedApoZero(Kto):
    """Computes the KTO loss with the KL estimate fixed at 0."""

    uses_kl = False
