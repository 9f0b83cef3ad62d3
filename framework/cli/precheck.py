"""Finds most mistakes of a config before torch is imported, which takes seconds.

The fixed sections get the trainer's own checks, and a component's section is compared with its definition in the JSON
Schema. The trainer repeats all this with the real classes, and goes on to what needs the model or the device.

The library jsonschema is not used, since importing it would take longer than all of these checks. A keyword that is
not read here allows any value, and so leaves that value to the trainer.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from types import NoneType, SimpleNamespace
from typing import Any

from framework.cli.schema_file import JsonSchema, load_definitions, loss_options
from framework.config import Config, Lora, modelscope_keys, schema
from framework.config.checker import MISSING_KEY, Checker, json_problem, parameter_names
from framework.config.optimizing import OptimizerOptions, SchedulerOptions
from framework.config.sections import check_batch_sizes, check_sections, with_default_type, with_long_forms
from framework.core import Registry

# The sections inside components' sections. Their dataclasses need no torch.
_SUBSECTIONS = {f"#/$defs/{section.__name__}": section for section in (Lora, OptimizerOptions, SchedulerOptions)}
# The words are pydantic's, so that the trainer's message for a value is the same.
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "array": ((list,), "a valid array"),
    "boolean": ((bool,), "a valid boolean"),
    "integer": ((int,), "a valid integer"),
    "null": ((NoneType,), "null"),
    "number": ((int, float), "a valid number"),
    "object": ((dict,), "an object"),
    "string": ((str,), "a valid string"),
}
_BOUNDS: dict[str, tuple[Callable[..., bool], str]] = {
    "minimum": (operator.ge, "greater than or equal to"),
    "exclusiveMinimum": (operator.gt, "greater than"),
    "maximum": (operator.le, "less than or equal to"),
    "exclusiveMaximum": (operator.lt, "less than"),
}


def precheck(given: Config) -> None:
    """Raise one ConfigError with every problem that can be found without torch. `given` is not changed."""
    cfg = Config(given.to_dict())
    modelscope_keys.translate(cfg, quietly=True)
    checker = DefinitionChecker()
    registries = load_definitions()
    defaults = None
    if not cfg.get("plugins"):  # With plug-ins, any component's name may be one that they register.
        with checker.at("train.type"):
            trainer = cfg.safe_get("train.type", schema.Train.type)
            defaults = SimpleNamespace(**registries["TRAINERS"].require(trainer, key="train.type"))
    elif isinstance(cfg.get("train"), dict):  # They may add keys to this section.
        cfg.train = {key: value for key, value in cfg.train.items() if key in parameter_names(schema.Train)}
    if defaults is None:
        checker.section(schema.RunConfig, with_long_forms(cfg.to_dict()))
    else:
        filled = check_sections(checker, cfg.to_dict(), defaults, registries)
        _check_loss(checker, with_default_type(filled["train"]["loss"], defaults.loss), registries["LOSSES"])
        check_batch_sizes(checker, filled, defaults, replicas=1)
    checker.finish()


def _check_loss(checker: Checker, section: object, losses: Registry) -> None:
    """Check a single loss. Mixes, and options that belong to other losses, are left to the trainer."""
    if isinstance(section, dict) and isinstance(section["type"], str):
        options = loss_options(losses)
        left_to_trainer = {"loss_weights"}.union(*options.values()) - options.get(section["type"], set())
        checked_here = {key: value for key, value in section.items() if key not in left_to_trainer}
        checker.component(losses, checked_here, "train.loss")


class DefinitionChecker(Checker):
    """A `Checker` for the registries of `load_definitions`, which hold JSON Schema in place of classes."""

    def check_arguments(
        self, component: Any, given: Mapping[str, object], key: str, supplied: Collection[str], shared: type | None
    ) -> dict[str, object]:
        keys = {name: allowed for name, allowed in component["properties"].items() if name not in ("type", *supplied)}
        subsections = {name: _subsection(allowed) for name, allowed in keys.items()}
        filled = {name: allowed["default"] for name, allowed in keys.items() if "default" in allowed} | dict(given)
        for name in component["required"]:
            if name not in given:
                self.add(f"{key}.{name}", MISSING_KEY)
        for name, value in given.items():
            if name not in keys:
                if not component["additionalProperties"]:
                    self.add_unknown_key(name, subsections, f"{key}.")
            elif (subsection := subsections[name]) and (value is not None or "anyOf" not in keys[name]):
                filled[name] = self.section(subsection, value, f"{key}.{name}", "anyOf" in keys[name])
            elif problems := json_problem(value) or list(_problems(keys[name], value)):
                self.add_wrong_value(f"{key}.{name}", value, problems)
        return filled


def _subsection(allowed: JsonSchema) -> type | None:
    """Return the dataclass of a key that is a nested section, or else None. One with `anyOf` may also be null."""
    return _SUBSECTIONS.get(allowed.get("anyOf", [allowed])[0].get("$ref"))


def _problems(allowed: JsonSchema, value: object) -> Iterator[str]:
    """Yield what the JSON `value` should be to fit the schema `allowed`, and nothing if it fits."""
    choices = allowed.get("enum", [allowed["const"]] if "const" in allowed else [])
    if "anyOf" in allowed:
        by_member = [list(_problems(member, value)) for member in allowed["anyOf"]]
        if all(by_member):
            yield from (problem for problems in by_member for problem in problems if problem != "should be null")
    elif choices:
        if value not in choices:
            yield "should be " + " or ".join(", ".join(map(repr, choices)).rsplit(", ", 1))
    elif "type" in allowed:
        types, words = _TYPES[allowed["type"]]
        # A config may write a whole number as 3.0 or 1e4.
        if type(value) in types or (int in types and isinstance(value, float) and value.is_integer()):
            yield from _problems_within_type(allowed, value)
        else:
            yield f"should be {words}"


def _problems_within_type(allowed: JsonSchema, value: object) -> Iterator[str]:
    for keyword, (holds, words) in _BOUNDS.items():
        if keyword in allowed and not holds(value, allowed[keyword]):
            yield f"should be {words} {allowed[keyword]:g}"
    if value == "" and allowed.get("minLength"):
        yield "String should have at least 1 character"
    if isinstance(value, list):
        members = allowed.get("prefixItems", [allowed.get("items", {})] * len(value))
        if len(members) != len(value):
            yield f"should have {len(members)} items"
        for member, item in zip(members, value, strict=False):
            yield from _problems(member, item)
    if isinstance(value, dict) and isinstance(allowed.get("additionalProperties"), dict):
        for item in value.values():
            yield from _problems(allowed["additionalProperties"], item)
