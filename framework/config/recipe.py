"""Compares a run's config with the one that its checkpoint holds.

A run's recipe is its config without the keys that the schema marks with `may_change_on_resume`.
"""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

from framework.config import schema
from framework.config.fields import MAY_CHANGE_ON_RESUME
from framework.config.signature import read_signature, section_class

_MAX_VALUE_LENGTH = 80
_COMPONENTS = *schema.MODEL_ROLES, "model.lora", "train.loss", "train.optimizer", "train.lr_scheduler"
_SECTIONS_OF_COMPONENTS = "lora", "options"


@dataclasses.dataclass(frozen=True)
class Difference:
    """One way in which a run differs from a saved one. As a string, it is `key: description`."""

    key: str
    description: str

    def __str__(self) -> str:
        return f"{self.key}: {self.description}"


def recipe_changes(before: Mapping[str, Any], now: schema.RunConfig) -> list[Difference]:
    """Return each difference that forbids resuming, given a checkpoint's config and that of the present run."""
    # A checkpoint holds JSON, in which a number as a key has become text.
    return differences(before, json.loads(json.dumps(now.to_dict())), ignored=keys_that_may_change(type(now)))


def keys_that_may_change(section: type = schema.RunConfig, prefix: str = "") -> set[str]:
    """Return the dotted keys that may differ on resuming. Each stands for all that is under it too."""
    keys: set[str] = set()
    parameters = read_signature(section).parameters  # Unlike the fields, these have their annotations evaluated.
    for field in dataclasses.fields(section):
        key = prefix + field.name
        subkeys = field.metadata.get(MAY_CHANGE_ON_RESUME)
        if subkeys:
            keys.update(f"{key}.{subkey}" for subkey in subkeys)
        elif subkeys is not None:
            keys.add(key)
        elif field.init and (subsection := section_class(parameters[field.name].annotation)):
            keys.update(keys_that_may_change(subsection, f"{key}."))
    return keys


def differences(before: object, now: object, key: str = "", ignored: Collection[str] = ()) -> list[Difference]:
    """Compare two JSON values that stand at the dotted `key`, except at the `ignored` keys."""
    if key in ignored or before == now:
        return []
    if isinstance(before, Mapping) and isinstance(now, Mapping) and not _is_argument(key, now):
        prefix = f"{key}." if key else ""
        # A key that only one side has came with another release, or with another `type`, which is itself reported.
        shared = [name for name in now if name in before]
        return [found for name in shared for found in differences(before[name], now[name], prefix + name, ignored)]
    return [Difference(key, f"was {json.dumps(before)[:_MAX_VALUE_LENGTH]}, now {json.dumps(now)[:_MAX_VALUE_LENGTH]}")]


def _is_argument(key: str, value: Mapping[str, Any]) -> bool:
    """Return whether this mapping is a component's argument, such as `mrl_dims`, whose keys are the user's own."""
    component, _, name = key.rpartition(".")
    is_of_component = component in _COMPONENTS or component.startswith("train.loss.")
    return is_of_component and name not in _SECTIONS_OF_COMPONENTS and "type" not in value
