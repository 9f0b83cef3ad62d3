"""Checks and builds a `train.loss` section, whose `type` is one name or a list of names to mix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.core.config.checker import Checker, NonNegative, parameter_names
from framework.losses.base import LOSSES, Loss
from framework.losses.dpo import MarginLoss
from framework.losses.preference import Pairs, PreferenceLoss
from framework.losses.reference_free import ReferenceFreeLoss

KEY = "train.loss"
# These values ask for nothing, so they may stand beside a loss that lacks the option.
_NEUTRAL = {
    "label_smoothing": (0,),
    "f_divergence_type": ("reverse_kl",),
    "f_alpha_divergence_coef": (0.5,),
    "rpo_alpha": (None, 0),
    "ld_alpha": (None, 1),
}


@dataclass(frozen=True)
class _MixOptions:
    loss_weights: list[NonNegative] | None = None


class Mix(PreferenceLoss):
    """A weighted sum. The options that all preference losses share, such as `rpo_alpha`, apply once."""

    def __init__(self, members: Sequence[PreferenceLoss], weights: Sequence[float], **options: Any) -> None:
        super().__init__(**options)
        self.members, self.weights = members, weights
        self.couples_rows = any(member.couples_rows for member in members)
        self.uses_nll = any(member.uses_nll for member in members)

    def share(self, pairs: Pairs) -> Tensor:
        shares = [weight * member.share(pairs) for member, weight in zip(self.members, self.weights, strict=True)]
        return torch.stack(shares).sum()


def build_loss(section: Mapping[str, Any]) -> Loss:
    if not isinstance(section["type"], list):
        return LOSSES.build_from_cfg(section)
    members = [LOSSES.build_from_cfg({"type": name, **_taken(LOSSES.get(name), section)}) for name in section["type"]]
    return Mix(members, section.get("loss_weights") or [1.0] * len(members), **_taken(PreferenceLoss, section))


def check_loss(checker: Checker, given: Any) -> dict[str, Any]:
    """The section with its defaults filled in."""
    given = {"type": given} if isinstance(given, str | list) else given
    if not isinstance(given, Mapping):
        return checker.component(LOSSES, given, KEY)
    given = dict(given)
    is_list = isinstance(given["type"], list)
    names = given["type"] if is_list else [given["type"]]
    if not names or not all(isinstance(name, str) and LOSSES.get(name) for name in names):
        for name in names or [None]:
            with checker.at(KEY):
                LOSSES.require(name, key=f"{KEY}.type")
        return given
    if is_list and len(names) == 1 and given.get("loss_weights") is None:
        given["type"], is_list = names[0], False
    _refuse_foreign_options(checker, given, names, is_list)
    return _check_mix(checker, given, names) if is_list else checker.component(LOSSES, given, KEY)


def _taken(component: Any, section: Mapping[str, Any]) -> dict[str, Any]:
    names = parameter_names(component)
    return {key: value for key, value in section.items() if key in names and value is not None}


def _refuse_foreign_options(checker: Checker, given: dict[str, Any], names: Sequence[str], is_list: bool) -> None:
    """Take the options of other losses out of `given`. Keys that no loss knows stay, to be reported as misspelt."""
    options = {name: parameter_names(component) for name, component in LOSSES.modules["default"].items()}
    for key in [key for key in given if key != "type" and not any(key in options[name] for name in names)]:
        takers = ", ".join(name for name in options if key in options[name])
        if key == "loss_weights" and not is_list:
            if given.pop(key) is not None:
                checker.add(f"{KEY}.{key}", "it weighs a list of types, and type is one name. Remove it.")
        elif takers and given.pop(key) not in _NEUTRAL.get(key, ()):
            checker.add(f"{KEY}.{key}", f"it means nothing for {' or '.join(names)}. Remove it, or use: {takers}.")


def _check_mix(checker: Checker, given: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    for name in names:
        component = LOSSES.get(name)
        is_pairwise = isinstance(component, type) and issubclass(component, PreferenceLoss)
        if not is_pairwise or issubclass(component, ReferenceFreeLoss):
            checker.add(f"{KEY}.type", f"'{name}' cannot be mixed: only the DPO family can. Use it alone.")
            return dict(given)
    if len(set(names)) < len(names):
        checker.add(f"{KEY}.type", "a loss is listed twice. List it once, and raise its weight in loss_weights.")
    if given.get("f_divergence_type", "reverse_kl") != "reverse_kl":
        # One sum cannot hold the policy to the reference by two measures. `sft` has none.
        for name in (name for name in names if name != "sft" and not issubclass(LOSSES.get(name), MarginLoss)):
            checker.add(f"{KEY}.f_divergence_type", f"it means nothing for {name}. Remove one of the two.")

    known = {"type", "loss_weights"}.union(*(parameter_names(LOSSES.get(name)) for name in names))
    checker.unknown_keys(given, known, KEY)
    weights = checker.section(_MixOptions, _taken(_MixOptions, given), KEY)["loss_weights"]
    weights = [1.0] * len(names) if weights is None else weights
    if len(weights) != len(names) or not any(weights):
        checker.add(f"{KEY}.loss_weights", f"give one weight for each of the {len(names)} types, and not all zero.")

    filled = [checker.component(LOSSES, {"type": name, **_taken(LOSSES.get(name), given)}, KEY) for name in names]
    # A default on which the losses differ is written as null, which leaves it to each.
    agreed = {
        key: value if all(other.get(key, value) == value for other in filled) else None
        for member in filled
        for key, value in member.items()
    }
    return {**agreed, "type": list(names), "loss_weights": weights}
