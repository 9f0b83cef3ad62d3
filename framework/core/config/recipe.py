"""Compares a run's config with the one that its checkpoint holds.

A run's recipe is its config without the keys that the schema marks with `may_change_on_resume`.
"""

import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from framework.core.config import schema
from framework.core.config.fields import MAY_CHANGE_ON_RESUME
from framework.core.config.signature import section_class

_MAX_VALUE_LENGTH = 80
_COMPONENTS = "model", "model.lora", "ref_model", "teacher", "train.loss", "train.optimizer", "train.lr_scheduler"
_SECTIONS_OF_COMPONENTS = "lora", "options"
# What the releases that lacked these keys did.
_VALUES_BEFORE_KEYS_EXISTED: dict[str, Any] = {
    "dataset.max_rows": None,
    "preprocessor.train_turns": "all",
    "model.quantization": None,
    "ref_model.quantization": None,
    "model.new_tokens": None,
    "model.freeze": None,
    "model.lora.use_dora": False,
    "model.lora.use_rslora": False,
    "model.lora.modules_to_save": [],
    "model.lora.rank_pattern": {},
    "model.lora.alpha_pattern": {},
    "train.optimizer.options.groups": [],
    "train.router_loss_coefficient": 0.0,
}


def recipe_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return a line such as `train.seed: was 42, now 1` for each difference that forbids resuming.

    Args:
        before: The checked config that the checkpoint holds.
        now: The checked config of the run that is about to resume.
    """
    # A checkpoint holds JSON, in which a number as a key has become text.
    return list(_changes(before, json.loads(json.dumps(now)), "", keys_that_may_change()))


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return such lines for any two JSON objects. A key that only one of them has came with another release."""
    return list(_changes(before, now, "", ()))


def keys_that_may_change(section: type = schema.Root, prefix: str = "") -> set[str]:
    """Return the dotted keys that may differ on resuming. Each stands for all that is under it too."""
    keys: set[str] = set()
    for field in dataclasses.fields(section):
        key = prefix + field.name
        subkeys = field.metadata.get(MAY_CHANGE_ON_RESUME)
        if subkeys:
            keys.update(f"{key}.{subkey}" for subkey in subkeys)
        elif subkeys is not None:
            keys.add(key)
        elif subsection := section_class(field.type):
            keys.update(keys_that_may_change(subsection, f"{key}."))
    return keys


def _changes(before: Any, now: Any, key: str, ignored: Collection[str]) -> Iterator[str]:
    if key in ignored:
        return
    if isinstance(before, Mapping) and isinstance(now, Mapping) and not _is_argument(key, now):
        for name in now:
            subkey = f"{key}.{name}" if key else name
            # A key that only one side has came with another release, or with another `type`, which is itself reported.
            if name in before or subkey in _VALUES_BEFORE_KEYS_EXISTED:
                earlier = before.get(name, _VALUES_BEFORE_KEYS_EXISTED.get(subkey))
                yield from _changes(earlier, now[name], subkey, ignored)
    elif before != now:
        yield f"{key}: was {json.dumps(before)[:_MAX_VALUE_LENGTH]}, now {json.dumps(now)[:_MAX_VALUE_LENGTH]}"


def _is_argument(key: str, value: Mapping[str, Any]) -> bool:
    """Return whether this mapping is a component's argument, such as `mrl_dims`, whose keys are the user's own."""
    component, _, name = key.rpartition(".")
    is_of_component = component in _COMPONENTS or component.startswith("train.loss.")
    return is_of_component and name not in _SECTIONS_OF_COMPONENTS and "type" not in value
