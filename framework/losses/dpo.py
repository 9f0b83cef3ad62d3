"""The DPO family of losses. Each one takes only the options that affect it.

In the formulas, `c` and `r` are the log-ratios of the chosen and the rejected answer, `z` is `beta * (c - r)`, and
`e` is `label_smoothing`.
"""

import math
from typing import Annotated, Any, Literal

import pydantic
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.config import Positive
from framework.losses.base import LOSSES
from framework.losses.preference import NllAverage, Pairs, PreferenceLoss, smoothed_logistic

# At 0.5 or more, the rejected answer would be the preferred one.
Smoothing = Annotated[float, pydantic.Field(ge=0, lt=0.5)]
Divergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]
# This leaves a margin below 88.7, where exp overflows in fp32.
_MAX_EXPONENT = 80.0


class MarginLoss(PreferenceLoss):
    """The base class of losses that depend only on the margin: the chosen answer's score minus the rejected one's.

    A score is the derivative of the f-divergence's generator at the answer's probability ratio (Wang et al., 2023).
    For the default, reverse KL, that is the log-ratio itself.

    Args:
        f_divergence_type: The divergence that keeps the policy near the reference.
        f_alpha_divergence_coef: The alpha of `alpha_divergence`.
        **options: The arguments of `PreferenceLoss`.

    Attributes:
        per_token: Whether each score is divided by its answer's length.
    """

    per_token = False

    def __init__(
        self, f_divergence_type: Divergence = "reverse_kl", f_alpha_divergence_coef: float = 0.5, **options: Any
    ) -> None:
        super().__init__(**options)
        if f_divergence_type != "alpha_divergence" and f_alpha_divergence_coef != 0.5:
            raise ValueError(
                "f_alpha_divergence_coef needs f_divergence_type 'alpha_divergence'. Set it, or remove this."
            )
        self.divergence = f_divergence_type
        self.alpha = f_alpha_divergence_coef

    def of_margin(self, margin: Tensor) -> Tensor:
        """Compute the loss of each pair from its margin.

        Args:
            margin: (pairs,) The chosen answer's score minus the rejected one's, not multiplied by `beta`.

        Returns:
            (pairs,) The losses, not reduced.
        """
        raise NotImplementedError

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return self.of_margin(chosen - rejected)

    def share(self, pairs: Pairs) -> Tensor:
        scores = self._scores(pairs.log_ratios)
        if self.per_token:
            scores = scores / pairs.lengths
        return self._share_of_pairs(scores.unbind(1), pairs)

    def _scores(self, log_ratios: Tensor) -> Tensor:
        if self.divergence == "js_divergence":
            return F.logsigmoid(log_ratios) + math.log(2)
        # Both directions of KL are alpha-divergences.
        alpha = {"reverse_kl": 1.0, "forward_kl": 0.0}.get(self.divergence, self.alpha)
        power = alpha - 1
        if abs(power) < 1e-6:  # The formula below tends to the log-ratio as the power tends to 0.
            return log_ratios
        return (power * log_ratios).clamp(max=_MAX_EXPONENT).expm1() / power


@LOSSES.register_module(module_name="sigmoid")
class Sigmoid(MarginLoss):
    """Direct preference optimization (Rafailov et al., 2023).

    With `z = beta * margin` and `e = label_smoothing`, the loss is `-(1 - e) * logsigmoid(z) - e * logsigmoid(-z)`.

    Args:
        label_smoothing: The probability that a pair's preference is the wrong way round.
        **options: The arguments of `MarginLoss` and `PreferenceLoss`.
    """

    def __init__(self, label_smoothing: Smoothing = 0.0, **options: Any) -> None:
        super().__init__(**options)
        self.label_smoothing = label_smoothing

    def of_margin(self, margin: Tensor) -> Tensor:
        return smoothed_logistic(self.beta * margin, self.label_smoothing)


@LOSSES.register_module(module_name="robust")
class Robust(Sigmoid):
    """Robust DPO is unbiased when a fraction `label_smoothing` of the pairs is the wrong way round.

    The loss is `(e * logsigmoid(-z) - (1 - e) * logsigmoid(z)) / (1 - 2 * e)`.
    """

    def of_margin(self, margin: Tensor) -> Tensor:
        logits = self.beta * margin
        flip_rate = self.label_smoothing
        return (flip_rate * F.logsigmoid(-logits) - (1 - flip_rate) * F.logsigmoid(logits)) / (1 - 2 * flip_rate)


@LOSSES.register_module(module_name="exo_pair")
class Exo(Sigmoid):
    """EXO minimises the KL divergence from the model's preference to the smoothed label.

    The two distributions are `(sigmoid(z), sigmoid(-z))` and `(1 - e, e)`.
    """

    def __init__(self, label_smoothing: Smoothing = 1e-3, **options: Any) -> None:
        if label_smoothing == 0:
            raise ValueError("exo_pair is infinite with label_smoothing 0. Remove the key to get 1e-3.")
        super().__init__(label_smoothing, **options)

    def of_margin(self, margin: Tensor) -> Tensor:
        model_chosen = F.logsigmoid(self.beta * margin)
        model_rejected = F.logsigmoid(-self.beta * margin)
        chosen_term = model_chosen.exp() * (model_chosen - math.log1p(-self.label_smoothing))
        rejected_term = model_rejected.exp() * (model_rejected - math.log(self.label_smoothing))
        return chosen_term + rejected_term


@LOSSES.register_module(module_name="sigmoid_norm")
class NormalisedSigmoid(MarginLoss):
    """Computes the DPO loss with each answer's score divided by its length."""

    per_token = True

    def of_margin(self, margin: Tensor) -> Tensor:
        return -F.logsigmoid(self.beta * margin)


@LOSSES.register_module(module_name="hinge")
class Hinge(MarginLoss):
    """Computes the hinge loss, which is 0 once the rewards differ by 1 or more."""

    def of_margin(self, margin: Tensor) -> Tensor:
        return torch.relu(1 - self.beta * margin)


@LOSSES.register_module(module_name="ipo")
class Ipo(MarginLoss):
    """IPO regresses the margin of the per-token scores towards 1 / (2 * beta)."""

    per_token = True

    def of_margin(self, margin: Tensor) -> Tensor:
        return (margin - 0.5 / self.beta).square()


@LOSSES.register_module(module_name="discopop")
class DiscoPop(MarginLoss):
    """DiscoPOP is the logistic loss for negative margins and the exponential loss for positive ones.

    With `m = sigmoid(z / discopop_tau)`, the loss is `m * exp(-z) - (1 - m) * logsigmoid(z)`.
    """

    def __init__(self, discopop_tau: Positive = 0.05, **options: Any) -> None:
        super().__init__(**options)
        self.tau = discopop_tau

    def of_margin(self, margin: Tensor) -> Tensor:
        logits = self.beta * margin
        # `m * exp(-z)` is computed in log space, since `exp(-z)` overflows just where `m` underflows.
        exponential = (F.logsigmoid(logits / self.tau) - logits).exp()
        return exponential - torch.sigmoid(-logits / self.tau) * F.logsigmoid(logits)


@LOSSES.register_module(module_name="nca_pair")
class Nca(PreferenceLoss):
    """Noise contrastive alignment optimises each answer's absolute reward, and not only the margin."""

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        both = F.logsigmoid(-self.beta * chosen) + F.logsigmoid(-self.beta * rejected)
        return -F.logsigmoid(self.beta * chosen) - both / 2


@LOSSES.register_module(module_name="bco_pair")
class Bco(PreferenceLoss):
    """Binary classifier optimization classifies chosen answers as 1 and rejected ones as 0, by their rewards."""

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return -F.logsigmoid(self.beta * chosen) - F.logsigmoid(-self.beta * rejected)


@LOSSES.register_module(module_name="sppo_hard")
class Sppo(PreferenceLoss):
    """SPPO with hard labels regresses the chosen reward towards 1/2 and the rejected one towards -1/2."""

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        target = 0.5 / self.beta
        return (chosen - target).square() + (rejected + target).square()


@LOSSES.register_module(module_name="apo_zero")
class ApoZero(PreferenceLoss):
    """APO-zero raises the chosen answer's likelihood and lowers the rejected one's."""

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return torch.sigmoid(-self.beta * chosen) + torch.sigmoid(self.beta * rejected)


@LOSSES.register_module(module_name="apo_down")
class ApoDown(PreferenceLoss):
    """APO-down lowers the likelihood of both answers, and the rejected one's more."""

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return torch.sigmoid(self.beta * chosen) + torch.sigmoid(self.beta * (rejected - chosen))


@LOSSES.register_module(module_name="aot_unpaired")
class UnpairedAot(PreferenceLoss):
    """Compares the chosen and the rejected log-ratios of equal rank in the global batch."""

    couples_rows = True

    def __init__(self, label_smoothing: Smoothing = 0.0, **options: Any) -> None:
        super().__init__(**options)
        self.label_smoothing = label_smoothing

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return smoothed_logistic(self.beta * (chosen.sort().values - rejected.sort().values), self.label_smoothing)


@LOSSES.register_module(module_name="aot")
class Aot(UnpairedAot):
    """Compares the policy's and the reference's margins of equal rank in the global batch."""

    def share(self, pairs: Pairs) -> Tensor:
        reference = (pairs.logps - pairs.log_ratios).detach()
        margins = [logps[:, 0] - logps[:, 1] for logps in (pairs.logps, reference)]
        return self._share_of_pairs(margins, pairs)


@LOSSES.register_module(module_name="sft")
class ChosenNll(PreferenceLoss):
    """Computes the negative log-likelihood of the chosen answers.

    The reference model and `beta` affect only the logged rewards.
    """

    uses_nll = True

    def __init__(self, beta: Positive = 0.1, reference_free: bool = False, nll_average: NllAverage = "tokens") -> None:
        super().__init__(beta, reference_free, nll_average=nll_average)

    def share(self, pairs: Pairs) -> Tensor:
        return pairs.chosen_nll
