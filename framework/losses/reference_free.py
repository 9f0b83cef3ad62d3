"""Preference losses that are defined without a reference model."""

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.config import NonNegative, Positive
from framework.losses.base import LOSSES
from framework.losses.dpo import Smoothing
from framework.losses.preference import NllAverage, Pairs, PreferenceLoss, smoothed_logistic


class ReferenceFreeLoss(PreferenceLoss):
    """The base class of preference losses that never use a reference, and that cannot be mixed with others."""

    uses_reference = False


@LOSSES.register_module(module_name="simpo")
class SimPO(ReferenceFreeLoss):
    """SimPO takes per-token log-probabilities as rewards, which must differ by `simpo_gamma` (Meng et al., 2024).

    The loss is `-logsigmoid(beta * (chosen - rejected) - simpo_gamma)`, before any label smoothing.
    """

    def __init__(
        self,
        beta: Positive = 2.0,
        simpo_gamma: NonNegative = 0.5,
        label_smoothing: Smoothing = 0.0,
        rpo_alpha: NonNegative | None = None,
        nll_average: NllAverage = "tokens",
    ) -> None:
        super().__init__(beta, rpo_alpha=rpo_alpha, nll_average=nll_average)
        self.gamma = simpo_gamma
        self.label_smoothing = label_smoothing

    def rewards(self, pairs: Pairs) -> Tensor:
        return self.beta * pairs.mean_logps

    def share(self, pairs: Pairs) -> Tensor:
        chosen, rejected = self.rewards(pairs).unbind(1)
        return smoothed_logistic(chosen - rejected - self.gamma, self.label_smoothing).sum() / pairs.global_rows


@LOSSES.register_module(module_name="orpo")
class Orpo(ReferenceFreeLoss):
    """ORPO adds a loss on the odds ratio to the chosen answers' NLL (Hong et al., 2024).

    The loss is `NLL - beta * logsigmoid(log odds(chosen) - log odds(rejected))`. The odds are `p / (1 - p)`, where
    `log p` is the answer's log-probability per token. `beta` is the paper's lambda.
    """

    uses_nll = True

    def __init__(
        self, beta: Positive = 0.1, rpo_alpha: NonNegative | None = None, nll_average: NllAverage = "tokens"
    ) -> None:
        super().__init__(beta, rpo_alpha=rpo_alpha, nll_average=nll_average)

    def rewards(self, pairs: Pairs) -> Tensor:
        return self.beta * pairs.mean_logps

    def share(self, pairs: Pairs) -> Tensor:
        # An answer that is certain in fp32 would have infinite odds.
        logps = pairs.mean_logps.clamp(max=-torch.finfo(torch.float32).eps)
        log_odds = logps - (-logps.expm1()).log()
        chosen, rejected = log_odds.unbind(1)
        return pairs.chosen_nll - self.beta * F.logsigmoid(chosen - rejected).sum() / pairs.global_rows


@LOSSES.register_module(module_name="cpo")
class Cpo(ReferenceFreeLoss):
    """CPO is DPO against a uniform reference, plus `cpo_alpha` times the chosen answers' NLL (Xu et al., 2024)."""

    uses_nll = True

    def __init__(
        self,
        beta: Positive = 0.1,
        cpo_alpha: NonNegative = 1.0,
        label_smoothing: Smoothing = 0.0,
        nll_average: NllAverage = "tokens",
    ) -> None:
        super().__init__(beta, nll_average=nll_average)
        self.alpha = cpo_alpha
        self.label_smoothing = label_smoothing

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return smoothed_logistic(self.beta * (chosen - rejected), self.label_smoothing)

    def share(self, pairs: Pairs) -> Tensor:
        return super().share(pairs) + self.alpha * pairs.chosen_nll
