"""The defaults that have changed since a release, which a run that began with the earlier one keeps."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from framework.config import MODEL_ROLES, Config, parameter_names
from framework.models import MODELS

_ABSENT = object()


@dataclass(frozen=True)
class ChangedDefault:
    """A key whose default was another.

    Attributes:
        key: The dotted key.
        earlier: The value that does what the earlier default did.
        is_new_key: Whether the key came with the change, so that the configs that were stored before it lack the key.
        applies: Says of a stored config whether `earlier` was its default.
        unless: Another key. In a config that sets it, the default has never applied.
    """

    key: str
    earlier: object
    is_new_key: bool = False
    applies: Callable[[Config], object] = lambda stored: True
    unless: str | None = None


def _new_argument(role: str, name: str, earlier: object) -> ChangedDefault:
    """Return the entry for a new argument of the built-in models, which a plug-in's source need not take."""

    def is_taken(stored: Config) -> bool:
        source = MODELS.get(stored.safe_get(f"{role}.type"))
        return source is not None and name in parameter_names(source)

    return ChangedDefault(f"{role}.{name}", earlier, is_new_key=True, applies=is_taken)


def _has_type(section: str, kind: str) -> Callable[[Config], bool]:
    return lambda stored: stored.safe_get(f"{section}.type") == kind


CHANGED_DEFAULTS = (
    ChangedDefault("dataset.rules", 1, is_new_key=True),
    ChangedDefault("dataset.rules", 2),
    ChangedDefault("dataset.rules", 3),
    ChangedDefault("dataset.sample", "first", is_new_key=True),
    ChangedDefault("dataset.val_split", "row", applies=lambda stored: stored.safe_get("dataset.val_ratio")),
    ChangedDefault("preprocessor.markers", "tokens", is_new_key=True),
    ChangedDefault("preprocessor.max_turns", None, is_new_key=True),
    ChangedDefault("preprocessor.overflow", "drop"),
    ChangedDefault("preprocessor.unrendered", "drop", is_new_key=True),
    _new_argument("model", "despite", ["untrained-end-token", "left-padding"]),
    _new_argument("model", "document_prompt_name", ["document", "passage", "corpus"]),
    _new_argument("model", "new_head", "random"),
    *(_new_argument(role, "ignore_tensors", ".*") for role in MODEL_ROLES),
    ChangedDefault("train.lr_scheduler.options.warmup", None),
    ChangedDefault("train.max_epochs", 1, applies=_has_type("model", "sequence-classifier"), unless="train.max_iters"),
    ChangedDefault("train.optimizer.lr", 2e-5, applies=_has_type("model", "sequence-classifier")),
    ChangedDefault("train.optimizer.weight_decay", 0.1, applies=_has_type("train.optimizer", "Muon")),
    ChangedDefault("train.rollout.engine.importance_sampling", "sequence_mask"),
    # Such a run has not recorded whether it has had a signal.
    ChangedDefault(
        "train.rollout.patience", None, is_new_key=True, applies=lambda stored: stored.safe_get("train.rewards")
    ),
)


def with_new_keys(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored config in which each key that came with a changed default has its earlier value."""
    config = Config(stored)
    values = config.to_dict()
    for changed in CHANGED_DEFAULTS:
        section, name = _place(values, changed.key)
        if changed.is_new_key and section is not None and changed.applies(config):
            section.setdefault(name, copy.deepcopy(changed.earlier))
    return values


def keep_earlier_defaults(values: dict[str, Any], given: Config, stored: Mapping[str, Any]) -> Iterator[str]:
    """Give back to a begun run each default that it began with, and yield the keys for which that changes anything.

    Args:
        values: The config with today's defaults filled in, which is changed in place.
        given: The config as the user gave it. Only the keys that it leaves out or sets to `auto` are changed.
        stored: The run's config, in its present form.
    """
    began_with = Config(stored)
    for changed in CHANGED_DEFAULTS:
        section, name = _place(values, changed.key)
        is_open = given.safe_get(changed.key, "auto") == "auto" and not (
            changed.unless and given.safe_get(changed.unless)
        )
        had_earlier = began_with.safe_get(changed.key, _ABSENT) == changed.earlier and changed.applies(began_with)
        if is_open and had_earlier and section and section.get(name, changed.earlier) != changed.earlier:
            section[name] = copy.deepcopy(changed.earlier)
            yield changed.key


def _place(values: dict[str, Any], key: str) -> tuple[dict[str, Any] | None, str]:
    """Return the section that holds the dotted `key`, or None if there is no such section, and the key's last part."""
    *parents, name = key.split(".")
    section: object = values
    for parent in parents:
        section = section.get(parent) if isinstance(section, dict) else None
    return section if isinstance(section, dict) else None, name
