"""The base class of all losses on pairs of a chosen and a rejected answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.config import NonNegative, Positive, Share
from framework.core.contracts import checked_call
from framework.core.runtime.device import upload
from framework.losses.base import AnswerScores, Loss, LossOutput, Totals

NllAverage = Literal["tokens", "pairs"]


@dataclass(frozen=True)
class Pairs:
    """Holds the scores of a micro-batch's pairs. Column 0 is the chosen answer, and column 1 the rejected one.

    Attributes:
        logps: (pairs, 2) The policy's log-probability of each answer.
        log_ratios: (pairs, 2) `logps` minus the reference's, or just `logps` if the loss uses no reference.
        lengths: (pairs, 2) The number of labels in each answer.
        chosen_nll: A scalar: these pairs' share of the mean negative log-likelihood (NLL) of the global batch's
            chosen answers.
        global_rows: The number of pairs in the global batch.
    """

    logps: Tensor
    log_ratios: Tensor
    lengths: Tensor
    chosen_nll: Tensor
    global_rows: float

    @cached_property
    def mean_logps(self) -> Tensor:
        """Return each answer's log-probability per token, as (pairs, 2)."""
        return self.logps / self.lengths


class PreferenceLoss(Loss):
    """Averages `per_pair` over the pairs of the global batch.

    Args:
        beta: The factor that turns a log-ratio into a reward. A larger one keeps the policy nearer the reference.
        reference_free: Whether to use no reference model, and take its log-probabilities as 0.
        rpo_alpha: The weight with which the chosen answers' NLL is added to the loss.
        ld_alpha: The weight of the tokens by which one answer is longer than the other (Liu et al., 2024).
        nll_average: Whether any NLL is the mean over all chosen `tokens`, or the mean over `pairs` of each one's mean.

    Attributes:
        uses_nll: Whether the loss itself has a term in the chosen answers' NLL.
    """

    uses_reference = True
    uses_nll = False

    def __init__(
        self,
        beta: Positive = 0.1,
        reference_free: bool = False,
        rpo_alpha: NonNegative | None = None,
        ld_alpha: Share | None = None,
        nll_average: NllAverage = "tokens",
    ) -> None:
        self.beta = beta
        self.rpo_alpha = rpo_alpha
        self.ld_alpha = ld_alpha
        self.nll_average = nll_average
        self.uses_reference = self.uses_reference and not reference_free

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Compute the loss of each pair.

        Args:
            chosen: (pairs,) The chosen answer's log-ratio, `log policy(answer) - log reference(answer)`, summed over
                its tokens and not multiplied by `beta`.
            rejected: (pairs,) The same for the rejected answer.

        Returns:
            (pairs,) The losses, not reduced.
        """
        raise NotImplementedError

    def share(self, pairs: Pairs) -> Tensor:
        """Compute a micro-batch's share of the loss. Override this if `per_pair`'s log-ratios are not enough.

        Args:
            pairs: The micro-batch's scores, with tensors of shape (pairs, 2).

        Returns:
            A scalar: the sum of these pairs' losses divided by `pairs.global_rows`, without the `rpo_alpha` term.
        """
        return self._share_of_pairs(pairs.log_ratios.unbind(1), pairs)

    def _share_of_pairs(self, sides: Sequence[Tensor], pairs: Pairs) -> Tensor:
        return checked_call(self.per_pair, sides[0].shape, "a loss for each pair", *sides).sum() / pairs.global_rows

    def rewards(self, pairs: Pairs) -> Tensor:
        """Return each answer's implicit reward, as (pairs, 2). The `rewards/` metrics are computed from these."""
        return self.beta * pairs.log_ratios

    def __call__(self, scores: AnswerScores, totals: Totals) -> LossOutput:
        pairs = self._pairs(scores, totals)
        loss = checked_call(self.share, (), "these pairs' share of the loss", pairs)
        if self.rpo_alpha:
            loss = loss + self.rpo_alpha * pairs.chosen_nll
        rewards = checked_call(self.rewards, pairs.logps.shape, "a reward for each answer", pairs)
        chosen, rejected = rewards.detach().unbind(1)
        per_row = {
            "logps/chosen": pairs.logps[:, 0].detach(),
            "logps/rejected": pairs.logps[:, 1].detach(),
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/accuracies": chosen > rejected,
            "rewards/margins": chosen - rejected,
        }
        metrics = {name: values.sum() / totals.rows for name, values in per_row.items()}
        if self.uses_nll or self.rpo_alpha:
            metrics["nll_loss"] = pairs.chosen_nll.detach()
        return LossOutput(loss, metrics)

    def _pairs(self, scores: AnswerScores, totals: Totals) -> Pairs:
        # The NLL is taken before `ld_alpha` is applied, so every chosen token counts in full.
        if self.nll_average == "pairs":
            chosen_nll = -(scores.logps / scores.lengths)[:, 0].sum() / totals.rows
        else:
            chosen_nll = -scores.logps[:, 0].sum() / totals.labels[0]
        if self.ld_alpha is not None:
            weights = _length_weights(scores.label_counts, self.ld_alpha)
            scores = scores.weighted(upload(weights, scores.token_logps.device))
        log_ratios = scores.log_ratios if self.uses_reference else scores.logps
        return Pairs(scores.logps, log_ratios, scores.lengths, chosen_nll, totals.rows)


def smoothed_logistic(logits: Tensor, smoothing: float) -> Tensor:
    """Return the binary cross-entropy of each logit against a positive label flipped with probability `smoothing`."""
    return -(1 - smoothing) * F.logsigmoid(logits) - smoothing * F.logsigmoid(-logits)


def _length_weights(label_counts: list[list[int]], ld_alpha: float) -> Tensor:
    """Return (labels,) weights: 1 up to the length of each pair's shorter answer, and `ld_alpha` beyond it."""
    weights = [torch.where(torch.arange(count) < min(pair), 1.0, ld_alpha) for pair in label_counts for count in pair]
    return torch.cat(weights)
