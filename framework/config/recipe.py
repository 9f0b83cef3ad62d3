"""Compares a run's config with the one that its checkpoint holds.

A run's recipe is its config without the keys that the schema marks with `may_change_on_resume`.
"""

import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping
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
    present = json.loads(json.dumps(now.to_dict()))
    extra_keys = dict(_settings(type(now))).keys() - dict(_settings(schema.RunConfig)).keys()
    return differences(before, present, ignored=keys_that_may_change(type(now)), whole=extra_keys)


def keys_that_may_change(section: type = schema.RunConfig) -> set[str]:
    """Return the dotted keys that may differ on resuming. Each stands for all that is under it too."""
    keys: set[str] = set()
    for key, subkeys in _settings(section):
        if subkeys:
            keys.update(f"{key}.{subkey}" for subkey in subkeys)
        elif subkeys is not None:
            keys.add(key)
    return keys


def _settings(section: type, prefix: str = "") -> Iterator[tuple[str, Collection[str] | None]]:
    """Yield each dotted key with its `may_change_on_resume` mark, if any. An unmarked section gives the keys in it."""
    parameters = read_signature(section).parameters  # Unlike the fields, these have their annotations evaluated.
    for field in dataclasses.fields(section):
        key = prefix + field.name
        subkeys = field.metadata.get(MAY_CHANGE_ON_RESUME)
        if subkeys is None and field.init and (subsection := section_class(parameters[field.name].annotation)):
            yield from _settings(subsection, f"{key}.")
        else:
            yield key, subkeys


def differences(
    before: object, now: object, key: str = "", ignored: Collection[str] = (), whole: Collection[str] = ()
) -> list[Difference]:
    """Compare two JSON values that stand at the dotted `key`, except at the `ignored` keys.

    In a mapping at or under one of the keys `whole`, an entry that only one side has is a difference too.
    """
    if key in ignored or before == now:
        return []
    if isinstance(before, Mapping) and isinstance(now, Mapping) and not _is_argument(key, now):
        prefix = f"{key}." if key else ""
        # Outside `whole`, a one-sided entry came with another release, or with another `type`, which is reported.
        has_one_sided_entry = any(prefix + name not in ignored for name in before.keys() ^ now.keys())
        if not (has_one_sided_entry and any(prefix.startswith(f"{whole_key}.") for whole_key in whole)):
            shared = [(before[name], now[name], prefix + name) for name in now if name in before]
            return [found for entry in shared for found in differences(*entry, ignored, whole)]
    return [Difference(key, f"was {json.dumps(before)[:_MAX_VALUE_LENGTH]}, now {json.dumps(now)[:_MAX_VALUE_LENGTH]}")]


def _is_argument(key: str, value: Mapping[str, Any]) -> bool:
    """Return whether this mapping is a component's argument, such as `mrl_dims`, whose keys are the user's own."""
    component, _, name = key.rpartition(".")
    is_of_component = component in _COMPONENTS or component.startswith("train.loss.")
    return is_of_component and name not in _SECTIONS_OF_COMPONENTS and "type" not in value
