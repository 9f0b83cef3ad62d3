"""What all losses on pairs of a chosen and a rejected answer have in common."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.capabilities import Capability, declares
from framework.core.config.checker import NonNegative, Positive, Share
from framework.core.runtime.device import upload
from framework.losses.base import AnswerScores, Loss, LossOutput, Totals


@dataclass(frozen=True)
class Pairs:
    """Tensors are (pairs, 2), with the chosen answer first."""

    logps: Tensor
    log_ratios: Tensor
    """Policy minus reference, or the policy alone where the loss uses no reference."""
    lengths: Tensor
    chosen_nll: Tensor
    """These pairs' share of the global batch's mean, over the chosen answers' tokens."""
    global_rows: int

    @cached_property
    def mean_logps(self) -> Tensor:
        return self.logps / self.lengths


class PreferenceLoss(Loss):
    """The mean of `per_pair` over the global batch's pairs, plus `rpo_alpha` times the chosen answers' NLL.

    `ld_alpha` is the weight of the tokens by which one answer is longer than the other (Liu et al., 2024).
    """

    uses_reference = True
    uses_nll = False
    """Whether the loss itself has a term in the chosen answers' NLL."""

    def __init__(
        self,
        beta: Positive = 0.1,
        reference_free: bool = False,
        rpo_alpha: NonNegative | None = None,
        ld_alpha: Share | None = None,
    ) -> None:
        self.beta, self.rpo_alpha, self.ld_alpha = beta, rpo_alpha, ld_alpha
        self.uses_reference = self.uses_reference and not reference_free

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """The loss of each pair, from its two answers' log-ratios of policy to reference."""
        raise NotImplementedError

    def share(self, pairs: Pairs) -> Tensor:
        """These pairs' share of the loss. Override this one if the log-ratios are not enough."""
        return self.per_pair(*pairs.log_ratios.unbind(1)).sum() / pairs.global_rows

    def rewards(self, pairs: Pairs) -> Tensor:
        return self.beta * pairs.log_ratios

    @property
    def metric_names(self) -> tuple[str, ...]:
        rewards = (f"rewards/{name}" for name in ("chosen", "rejected", "accuracies", "margins"))
        return "logps/chosen", "logps/rejected", *rewards, *(["nll_loss"] if self.uses_nll or self.rpo_alpha else [])

    @declares(Capability.KNOWN_METRICS)
    def __call__(self, scores: AnswerScores, totals: Totals) -> LossOutput:
        pairs = self._pairs(scores, totals)
        loss = self.share(pairs)
        if self.rpo_alpha:
            loss = loss + self.rpo_alpha * pairs.chosen_nll
        chosen, rejected = self.rewards(pairs).detach().unbind(1)
        per_row = {
            "logps/chosen": pairs.logps[:, 0].detach(),
            "logps/rejected": pairs.logps[:, 1].detach(),
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/accuracies": chosen > rejected,
            "rewards/margins": chosen - rejected,
        }
        metrics = {name: rows.sum() / totals.rows for name, rows in per_row.items()}
        if "nll_loss" in self.metric_names:
            metrics["nll_loss"] = pairs.chosen_nll.detach()
        return LossOutput(loss, metrics)

    def _pairs(self, scores: AnswerScores, totals: Totals) -> Pairs:
        nll = -scores.logps[:, 0].sum() / totals.labels[0]
        if self.ld_alpha is not None:
            weights = [
                torch.where(torch.arange(count) < min(row), 1.0, self.ld_alpha)
                for row in scores.label_counts
                for count in row
            ]
            scores = scores.weighted(upload(torch.cat(weights), scores.token_logps.device))
        log_ratios = scores.log_ratios if self.uses_reference else scores.logps
        return Pairs(scores.logps, log_ratios, scores.lengths, nll, totals.rows)


def smoothed_logistic(logits: Tensor, smoothing: float) -> Tensor:
    """Cross-entropy with a label that is flipped with probability `smoothing`."""
    return -(1 - smoothing) * F.logsigmoid(logits) - smoothing * F.logsigmoid(-logits)
