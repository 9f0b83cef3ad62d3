"""Reads the config's JSON Schema, which describes the built-in components without importing torch.

`tools/generate_schema.py` writes the file. Each component has a definition in it, with a name such as `LOSSES.sigmoid`.
"""

import importlib.metadata
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.core.registry import DEFAULT_GROUP, Registry

JsonSchema = Mapping[str, Any]
SCHEMA_FILE = Path(__file__).parents[1] / "config.schema.json"
COMPONENT_REGISTRIES = "HOOKS", "LOSSES", "LR_SCHEDULERS", "METRICS", "MODELS", "OPTIMIZERS", "PARALLEL"
# These hold torch's classes, whose names and arguments differ between its releases. Each has the keys that hold in all.
TORCH_REGISTRIES = {
    "LR_SCHEDULERS": {"options": {"$ref": "#/$defs/SchedulerOptions"}},
    "OPTIMIZERS": {"options": {"$ref": "#/$defs/OptimizerOptions"}, "weight_decay": {"default": None}},
}

# The keywords that the file adds to JSON Schema. Editors ignore them.
TORCH_VERSION = "x-torch-version"
FROM_TORCH = "x-from-torch"
TRAINER_DEFAULTS = "x-trainer-defaults"
REWARD_NAMES = "x-reward-names"


class _OtherTorchRegistry(Registry):
    """Accepts any name with any arguments, since only the installed torch knows its classes."""

    def get(self, module_key: str, group_key: str = DEFAULT_GROUP) -> JsonSchema:
        open_definition = {"properties": TORCH_REGISTRIES[self.name], "required": [], "additionalProperties": True}
        return super().get(module_key, group_key) or open_definition


def installed_torch_version() -> str | None:
    """Return torch's release without a build's suffix such as `+cpu`, or None if no package metadata gives it."""
    try:
        return importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None


def load_definitions() -> dict[str, Registry]:
    """Return registries by name that hold the components' definitions. TRAINERS holds each trainer's defaults."""
    document = json.loads(SCHEMA_FILE.read_text(encoding="utf-8"))
    is_same_torch = document[TORCH_VERSION] == installed_torch_version()
    registries = {name: Registry(name) for name in (*COMPONENT_REGISTRIES, "REWARDS", "TRAINERS")}
    if not is_same_torch:
        registries |= {name: _OtherTorchRegistry(name) for name in TORCH_REGISTRIES}
    for title, definition in document["$defs"].items():
        registry_name, _, name = title.partition(".")
        if name and (is_same_torch or not definition.get(FROM_TORCH)):
            registries[registry_name].modules[DEFAULT_GROUP][name] = definition
    registries["TRAINERS"].modules[DEFAULT_GROUP] = document[TRAINER_DEFAULTS]
    registries["REWARDS"].modules[DEFAULT_GROUP] = {name: {} for name in document[REWARD_NAMES]}
    return registries


def loss_options(losses: Registry) -> dict[str, set[str]]:
    """Return the keys that each loss takes besides `type`, given the registry LOSSES of `load_definitions`."""
    return {name: loss["properties"].keys() - {"type"} for name, loss in losses.modules[DEFAULT_GROUP].items()}
