"""The DPO family. Each loss takes only the options that change it."""

import math
from typing import Annotated, Any, Literal

import pydantic
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.config.checker import Positive
from framework.losses.base import LOSSES
from framework.losses.preference import Pairs, PreferenceLoss, smoothed_logistic

# From one half on, the rejected answer would be the preferred one.
Smoothing = Annotated[float, pydantic.Field(ge=0, lt=0.5)]
Divergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]
_LARGEST_EXPONENT = 80.0


class MarginLoss(PreferenceLoss):
    """A loss on the difference of two scores. A score is f' of the probability ratio (Wang et al., 2023)."""

    per_token = False
    """Whether each score is divided by its answer's length."""

    def __init__(
        self, f_divergence_type: Divergence = "reverse_kl", f_alpha_divergence_coef: float = 0.5, **options: Any
    ) -> None:
        super().__init__(**options)
        if f_divergence_type != "alpha_divergence" and f_alpha_divergence_coef != 0.5:
            raise ValueError(
                "f_alpha_divergence_coef needs f_divergence_type 'alpha_divergence'. Set it, or remove this."
            )
        self.divergence, self.alpha = f_divergence_type, f_alpha_divergence_coef

    def of_margin(self, margin: Tensor) -> Tensor:
        raise NotImplementedError

    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return self.of_margin(chosen - rejected)

    def share(self, pairs: Pairs) -> Tensor:
        scores = self._scores(pairs.log_ratios)
        scores = scores / pairs.lengths if self.per_token else scores
        return self.per_pair(*scores.unbind(1)).sum() / pairs.global_rows

    def _scores(self, log_ratios: Tensor) -> Tensor:
        if self.divergence == "js_divergence":
            return F.logsigmoid(log_ratios) + math.log(2)
        # Both directions of KL are alpha-divergences.
        power = {"reverse_kl": 1.0, "forward_kl": 0.0}.get(self.divergence, self.alpha) - 1
        if abs(power) < 1e-6:
            return log_ratios
        return (power * log_ratios).clamp(max=_LARGEST_EXPONENT).expm1() / power


@LOSSES.register_module(module_name="sigmoid")
class Sigmoid(MarginLoss):
    """Direct preference optimization (Rafailov et al., 2023)."""

    def __init__(self, label_smoothing: Smoothing = 0.0, **options: Any) -> None:
        super().__init__(**options)
        self.label_smoothing = label_smoothing

    def of_margin(self, margin: Tensor) -> Tensor:
        return smoothed_logistic(self.beta * margin, self.label_smoothing)


@LOSSES.register_module(module_name="robust")
class Robust(Sigmoid):
    """Unbiased when a share `label_smoothing` of the pairs is the wrong way round."""

    def of_margin(self, margin: Tensor) -> Tensor:
        logits, flips = self.beta * margin, self.label_smoothing
        return (flips * F.logsigmoid(-logits) - (1 - flips) * F.logsigmoid(logits)) / (1 - 2 * flips)


@LOSSES.register_module(module_name="exo_pair")
class Exo(Sigmoid):
    """The KL divergence from the model's preference to the smoothed label."""

    def __init__(self, label_smoothing: Smoothing = 1e-3, **options: Any) -> None:
        if label_smoothing == 0:
            raise ValueError("exo_pair is infinite with label_smoothing 0. Remove the key to get 1e-3.")
        super().__init__(label_smoothing, **options)

    def of_margin(self, margin: Tensor) -> Tensor:
        agrees, disagrees = F.logsigmoid(self.beta * margin), F.logsigmoid(-self.beta * margin)
        kept, flipped = math.log1p(-self.label_smoothing), math.log(self.label_smoothing)
        return agrees.exp() * (agrees - kept) + disagrees.exp() * (disagrees - flipped)


@LOSSES.register_module(module_name="sigmoid_norm")
class NormalisedSigmoid(MarginLoss):
    per_token = True

    def of_margin(self, margin: Tensor) -> Tensor:
        return -F.logsigmoid(self.beta * margin)


@LOSSES.register_module(module_name="hinge")
class Hinge(MarginLoss):
    def of_margin(self, margin: Tensor) -> Tensor:
        return torch.relu(1 - self.beta * margin)


@LOSSES.register_module(module_name="ipo")
class Ipo(MarginLoss):
    per_token = True

    def of_margin(self, margin: Tensor) -> Tensor:
        return (margin - 0.5 / self.beta).square()


@LOSSES.register_module(module_name="discopop")
class DiscoPop(MarginLoss):
    """Logistic for negative margins and exponential for positive ones."""

    def __init__(self, discopop_tau: Positive = 0.05, **options: Any) -> None:
        super().__init__(**options)
        self.tau = discopop_tau

    def of_margin(self, margin: Tensor) -> Tensor:
        logits = self.beta * margin
        # One exponential, since its two factors would overflow and vanish together.
        exponential = (F.logsigmoid(logits / self.tau) - logits).exp()
        return exponential - torch.sigmoid(-logits / self.tau) * F.logsigmoid(logits)


@LOSSES.register_module(module_name="nca_pair")
class Nca(PreferenceLoss):
    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        both = F.logsigmoid(-self.beta * chosen) + F.logsigmoid(-self.beta * rejected)
        return -F.logsigmoid(self.beta * chosen) - both / 2


@LOSSES.register_module(module_name="bco_pair")
class Bco(PreferenceLoss):
    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return -F.logsigmoid(self.beta * chosen) - F.logsigmoid(-self.beta * rejected)


@LOSSES.register_module(module_name="sppo_hard")
class Sppo(PreferenceLoss):
    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        target = 0.5 / self.beta
        return (chosen - target).square() + (rejected + target).square()


@LOSSES.register_module(module_name="apo_zero")
class ApoZero(PreferenceLoss):
    def per_pair(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        return torch.sigmoid(-self.beta * chosen) + torch.sigmoid(self.beta * rejected)


@LOSSES.register_module(module_name="apo_down")
class ApoDown(PreferenceLoss):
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
        margins = (logps[:, 0] - logps[:, 1] for logps in (pairs.logps, reference))
        return self.per_pair(*margins).sum() / pairs.global_rows


@LOSSES.register_module(module_name="sft")
class ChosenNll(PreferenceLoss):
    """The reference and `beta` serve only the logged rewards."""

    uses_nll = True

    def __init__(self, beta: Positive = 0.1, reference_free: bool = False) -> None:
        super().__init__(beta, reference_free)

    def share(self, pairs: Pairs) -> Tensor:
        return pairs.chosen_nll
