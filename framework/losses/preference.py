"""Losses on pairs of a chosen and a rejected answer."""

import torch.nn.functional as F
from torch import Tensor

from framework.core.checker import Positive
from framework.losses.base import LOSSES, AnswerScores, Loss, LossOutput, Totals


class PreferenceLoss(Loss):
    """The mean of `per_pair` over the global batch's pairs."""

    uses_reference = True

    def __init__(self, beta: Positive = 0.1) -> None:
        self.beta = beta

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """The loss of each pair, from its two answers' log-ratios of policy to reference."""
        raise NotImplementedError

    def __call__(self, scores: AnswerScores, totals: Totals) -> LossOutput:
        losses = self.per_pair(*scores.log_ratios.unbind(1))
        logps, rewards = scores.logps.detach(), self.beta * scores.log_ratios.detach()
        figures = {
            "logps/chosen": logps[:, 0],
            "logps/rejected": logps[:, 1],
            "rewards/chosen": rewards[:, 0],
            "rewards/rejected": rewards[:, 1],
            "rewards/accuracies": rewards[:, 0] > rewards[:, 1],
            "rewards/margins": rewards[:, 0] - rewards[:, 1],
        }
        return LossOutput(
            losses.sum() / totals.rows, {name: rows.sum() / totals.rows for name, rows in figures.items()}
        )


@LOSSES.register_module(module_name="sigmoid")
class Sigmoid(PreferenceLoss):
    """Direct preference optimization (Rafailov et al., 2023)."""

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return -F.logsigmoid(self.beta * (chosen - rejected))
