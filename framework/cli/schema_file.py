"""Rebuilds the registries from the config's JSON Schema, since importing the real components imports torch.

`tools/generate_schema.py` writes the file. Each built-in component is a definition in it with a name such as
`LOSSES.sigmoid`. Here it becomes a stub: a function that has the component's signature and does nothing.
"""

import functools
import importlib.metadata
import inspect
import json
import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from types import GenericAlias, NoneType, SimpleNamespace
from typing import Annotated, Any, Literal

import pydantic

from framework.config import schema
from framework.core.registry import DEFAULT_GROUP, Registry

SCHEMA_FILE = Path(__file__).parents[1] / "config.schema.json"
COMPONENT_REGISTRIES = "HOOKS", "LOSSES", "LR_SCHEDULERS", "METRICS", "MODELS", "OPTIMIZERS", "PARALLEL"
TORCH_REGISTRIES = "LR_SCHEDULERS", "OPTIMIZERS"
"""The registries that hold torch's classes, whose names and arguments differ between torch's releases."""

# The keywords that the file adds to JSON Schema. Editors ignore them.
TORCH_VERSION = "x-torch-version"
FROM_TORCH = "x-from-torch"
TRAINER_DEFAULTS = "x-trainer-defaults"

_SCALAR_TYPES = {"boolean": bool, "integer": int, "null": NoneType, "number": float, "string": str}
_PYDANTIC_CONSTRAINTS = {
    "minimum": "ge",
    "exclusiveMinimum": "gt",
    "maximum": "le",
    "exclusiveMaximum": "lt",
    "minLength": "min_length",
    "maxLength": "max_length",
}
# The default of an optional key for which the file gives none.
_UNKNOWN_DEFAULT = object()


class _PermissiveRegistry(Registry):
    """Accepts a name that it does not know with any arguments, which leaves that section to the trainer."""

    def get(self, module_key: str, group_key: str = DEFAULT_GROUP) -> Any:
        return super().get(module_key, group_key) or _stub({})


def installed_torch_version() -> str | None:
    """Return torch's release without a build's suffix such as `+cpu`, or None if no package metadata gives it."""
    try:
        return importlib.metadata.version("torch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None


def load_registries() -> dict[str, Registry]:
    """Return registries of stubs by name. In TRAINERS, a name gives that trainer's defaults instead of a stub."""
    document = json.loads(SCHEMA_FILE.read_text(encoding="utf-8"))
    is_same_torch = document[TORCH_VERSION] == installed_torch_version()
    registries = {name: Registry(name) for name in (*COMPONENT_REGISTRIES, "TRAINERS")}
    if not is_same_torch:
        registries |= {name: _PermissiveRegistry(name) for name in TORCH_REGISTRIES}
    for title, definition in document["$defs"].items():
        registry_name, _, name = title.partition(".")
        if name and (is_same_torch or not definition.get(FROM_TORCH)):
            registries[registry_name].register_module(module_name=name, module_cls=_stub(definition))
    for name, defaults in document[TRAINER_DEFAULTS].items():
        registries["TRAINERS"].modules[DEFAULT_GROUP][name] = SimpleNamespace(**defaults)
    return registries


def _stub(definition: Mapping[str, Any]) -> Callable[..., None]:
    """Return a function whose parameters are the keys of a component's definition."""
    parameters = []
    for name, key_schema in definition.get("properties", {}).items():
        if name == "type":
            continue
        is_required = name in definition["required"]
        default = inspect.Parameter.empty if is_required else key_schema.get("default", _UNKNOWN_DEFAULT)
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=_annotation(key_schema))
        )
    if definition.get("additionalProperties", True):
        parameters.append(inspect.Parameter("other_keys", inspect.Parameter.VAR_KEYWORD))

    def stub() -> None: ...

    vars(stub)["__signature__"] = inspect.Signature(parameters)
    return stub


def _annotation(node: Any) -> Any:
    """Return the Python type that a piece of JSON Schema describes. What is not understood allows anything."""
    if not isinstance(node, Mapping):
        return Any
    if "$ref" in node:
        return getattr(schema, node["$ref"].rpartition("/")[2], Any)
    if "anyOf" in node:
        return functools.reduce(operator.or_, map(_annotation, node["anyOf"]))
    if "const" in node:
        return Literal[node["const"]]
    if "enum" in node:
        return Literal[tuple(node["enum"])]
    if "prefixItems" in node:
        return GenericAlias(tuple, tuple(map(_annotation, node["prefixItems"])))
    if node.get("type") == "array":
        return GenericAlias(list, _annotation(node.get("items")))
    if node.get("type") == "object":
        return GenericAlias(dict, (str, _annotation(node.get("additionalProperties"))))
    scalar = _SCALAR_TYPES.get(node.get("type", ""), Any)
    constraints = {argument: node[keyword] for keyword, argument in _PYDANTIC_CONSTRAINTS.items() if keyword in node}
    return Annotated[scalar, pydantic.Field(**constraints)] if constraints else scalar
