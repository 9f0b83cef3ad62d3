"""Checks and builds a `train.loss` section, whose `type` is one name or a list of names to mix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.config import Checker, NonNegative, parameter_names
from framework.losses.base import LOSSES, Loss
from framework.losses.dpo import MarginLoss
from framework.losses.preference import Pairs, PreferenceLoss
from framework.losses.reference_free import ReferenceFreeLoss

KEY = "train.loss"
# These values switch their option off, so they are accepted even for a loss that lacks the option.
_NEUTRAL_VALUES = {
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
    """Computes a weighted sum of losses. Options that all preference losses share, such as `rpo_alpha`, apply once."""

    def __init__(self, members: Sequence[PreferenceLoss], weights: Sequence[float], **options: Any) -> None:
        super().__init__(**options)
        self.members = members
        self.weights = weights
        self.couples_rows = any(member.couples_rows for member in members)
        self.uses_nll = any(member.uses_nll for member in members)

    def share(self, pairs: Pairs) -> Tensor:
        shares = [weight * member.share(pairs) for member, weight in zip(self.members, self.weights, strict=True)]
        return torch.stack(shares).sum()


def build_loss(section: Mapping[str, Any]) -> Loss:
    """Build the loss of a checked `train.loss` section. A list of types gives their weighted sum."""
    if not isinstance(section["type"], list):
        return LOSSES.build_from_cfg(section)
    members = [LOSSES.build_from_cfg(_member_section(name, section)) for name in section["type"]]
    weights = section.get("loss_weights") or [1.0] * len(members)
    return Mix(members, weights, **_accepted_options(PreferenceLoss, section))


def check_loss(checker: Checker, given: object) -> dict[str, Any]:
    """Check a `train.loss` section.

    Args:
        checker: Collects the mistakes that are found.
        given: The section as the user wrote it: a mapping, or just a name or a list of names.

    Returns:
        The section with its defaults filled in.
    """
    if isinstance(given, str | list):
        given = {"type": given}
    if not isinstance(given, Mapping):
        return checker.component(LOSSES, given, KEY)

    section = dict(given)
    is_mix = isinstance(section["type"], list)
    names = section["type"] if is_mix else [section["type"]]
    if not names or not all(isinstance(name, str) and LOSSES.get(name) for name in names):
        # An empty list is reported as a missing type.
        for name in names or [None]:
            with checker.at(KEY):
                LOSSES.require(name, key=f"{KEY}.type")
        return section
    if is_mix and len(names) == 1 and section.get("loss_weights") is None:
        section["type"] = names[0]
        is_mix = False

    _remove_inapplicable_options(checker, section, names, is_mix)
    if is_mix:
        return _check_mix(checker, section, names)
    return checker.component(LOSSES, section, KEY)


def _member_section(name: str, section: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": name, **_accepted_options(LOSSES.get(name), section)}


def _accepted_options(component: Callable[..., object], section: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that `component` takes. A null is left out, so that the component's default applies."""
    names = parameter_names(component)
    return {key: value for key, value in section.items() if key in names and value is not None}


def _remove_inapplicable_options(checker: Checker, section: dict[str, Any], names: Sequence[str], is_mix: bool) -> None:
    """Report and remove the options that belong to other losses than those in `names`.

    Keys that no loss knows stay in `section`, to be reported as misspelt.
    """
    options = {name: parameter_names(component) for name, component in LOSSES.modules["default"].items()}
    inapplicable = [key for key in section if key != "type" and not any(key in options[name] for name in names)]
    for key in inapplicable:
        accepted_by = ", ".join(name for name in options if key in options[name])
        if key == "loss_weights" and not is_mix:
            value = section.pop(key)
            if value is not None:
                checker.add(f"{KEY}.{key}", "it weighs a list of types, and type is one name. Remove it.")
        elif accepted_by:
            value = section.pop(key)
            if value not in _NEUTRAL_VALUES.get(key, ()):
                checker.add(
                    f"{KEY}.{key}", f"it means nothing for {' or '.join(names)}. Remove it, or use: {accepted_by}."
                )


def _check_mix(checker: Checker, section: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    for name in names:
        component = LOSSES.get(name)
        is_pairwise = isinstance(component, type) and issubclass(component, PreferenceLoss)
        if not is_pairwise or issubclass(component, ReferenceFreeLoss):
            checker.add(f"{KEY}.type", f"'{name}' cannot be mixed: only the DPO family can. Use it alone.")
            return dict(section)
    if len(set(names)) < len(names):
        checker.add(f"{KEY}.type", "a loss is listed twice. List it once, and raise its weight in loss_weights.")
    if section.get("f_divergence_type", "reverse_kl") != "reverse_kl":
        # All members must measure the distance to the reference by the same divergence. `sft` does not measure it.
        for name in names:
            if name != "sft" and not issubclass(LOSSES.get(name), MarginLoss):
                checker.add(f"{KEY}.f_divergence_type", f"it means nothing for {name}. Remove one of the two.")

    known = {"type", "loss_weights"}.union(*(parameter_names(LOSSES.get(name)) for name in names))
    checker.unknown_keys(section, known, KEY)
    weights = checker.section(_MixOptions, _accepted_options(_MixOptions, section), KEY)["loss_weights"]
    if weights is None:
        weights = [1.0] * len(names)
    if len(weights) != len(names) or not any(weights):
        checker.add(f"{KEY}.loss_weights", f"give one weight for each of the {len(names)} types, and not all zero.")

    members = [checker.component(LOSSES, _member_section(name, section), KEY) for name in names]
    return {**_merge_sections(members), "type": list(names), "loss_weights": weights}


def _merge_sections(members: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the members' options. One on which their defaults differ becomes null, so that each keeps its own."""
    merged = {}
    for member in members:
        for key, value in member.items():
            merged[key] = value if all(other.get(key, value) == value for other in members) else None
    return merged
