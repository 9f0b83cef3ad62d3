"""Checks config sections against the signatures that will receive them, and collects every problem."""

import dataclasses
import inspect
import json
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

import pydantic

from framework.core.errors import ConfigError, UserError, first_line, suggest
from framework.core.registry import Registry

Count = Annotated[int, pydantic.Field(ge=1)]
Natural = Annotated[int, pydantic.Field(ge=0)]
Positive = Annotated[float, pydantic.Field(gt=0)]
Fraction = Annotated[float, pydantic.Field(ge=0, lt=1)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]
Name = Annotated[str, pydantic.Field(min_length=1)]

_EMPTY = inspect.Parameter.empty
_ANY_CLASS = pydantic.ConfigDict(arbitrary_types_allowed=True)


class Checker:
    """Each check returns its section with the defaults filled in. A wrong value comes back as its default."""

    def __init__(self) -> None:
        self.problems: list[str] = []

    def add(self, key: str, problem: str) -> None:
        if f"{key}: {problem}" not in self.problems:
            self.problems.append(f"{key}: {problem}")

    def unknown_keys(self, given: Collection[str], known: Collection[str], key: str) -> None:
        for name in given:
            if name not in known:
                self.add(f"{key}.{name}", f"unknown key. {suggest(str(name), known)}")

    def is_valid(self, key: str) -> bool:
        """Whether nothing has been found at or under `key`."""
        return not any(problem.startswith((f"{key}:", f"{key}.", f"{key}[")) for problem in self.problems)

    def finish(self) -> None:
        if self.problems:
            raise ConfigError(self.problems)

    @contextmanager
    def at(self, key: str) -> Iterator[None]:
        """Record an objection raised inside, such as a constructor's, as a problem of `key`."""
        try:
            yield
        except ConfigError as error:
            self.problems.extend(error.problems)
        except (UserError, ValueError, TypeError) as error:
            self.add(key, first_line(error))

    def component(
        self, registry: Registry, given: Any, key: str, supplied: Collection[str] = (), shared: type | None = None
    ) -> dict[str, Any]:
        """Check `{type, ...}` against the registered component. A bare name stands for `{type: name}`.

        The framework passes the `supplied` arguments itself. `shared` is a dataclass of keys that any type takes.
        """
        given = {"type": given} if isinstance(given, str) else given
        if not isinstance(given, Mapping):
            self.add(key, f'expected an object such as {{"type": ...}}, got {_show(given)}.')
            return {"type": None}
        arguments = {name: value for name, value in given.items() if name != "type"}
        with self.at(key):
            component = registry.require(given.get("type"), key=f"{key}.type")
            parameters, is_open = _parameters(component)
            wanted = {name: parameter for name, parameter in parameters.items() if name not in supplied}
            arguments = self._fill(wanted | (_parameters(shared)[0] if shared else {}), is_open, arguments, key)
        return {"type": given.get("type"), **arguments}

    def section(self, target: Callable[..., Any], given: Any, key: str = "") -> dict[str, Any]:
        """Check a mapping against the signature of `target`. Parameters typed as dataclasses are subsections."""
        if not isinstance(given, Mapping):
            self.add(key, f"expected an object, got {_show(given)}.")
            return Checker().section(target, {}, key)
        return self._fill(*_parameters(target), given, key)

    def _fill(
        self, parameters: Mapping[str, inspect.Parameter], is_open: bool, given: Mapping[str, Any], key: str
    ) -> dict[str, Any]:
        filled = {}
        prefix = f"{key}." if key else ""
        for name, parameter in parameters.items():
            default = parameter.default
            if name in given:
                filled[name] = self._value(parameter, given[name], prefix + name)
            elif dataclasses.is_dataclass(default):
                filled[name] = dataclasses.asdict(typing.cast(Any, default))
            elif default is _EMPTY:
                self.add(prefix + name, "missing. This key is required.")
            elif _is_json(default):
                filled[name] = json.loads(json.dumps(default))
        for name in given:
            if name in parameters:
                continue
            if is_open:
                filled[name] = given[name]
            else:
                self.add(f"{prefix}{name}", f"unknown key. {_nearest_key(str(name), parameters, prefix)}")
        return filled

    def _value(self, parameter: inspect.Parameter, value: Any, key: str) -> Any:
        options = _options(parameter.annotation)
        if (subsection := section_class(parameter.annotation)) and not (value is None and types.NoneType in options):
            return self.section(subsection, value, key)
        problem = _mismatch(parameter.annotation, value)
        if problem is None:
            return json.loads(json.dumps(value))
        self.add(key, f"{problem}, got {_show(value)}.")
        return json.loads(json.dumps(parameter.default)) if _is_json(parameter.default) else None


def parameter_names(target: Callable[..., Any]) -> set[str]:
    return set(_parameters(target)[0])


def defaults_of(target: Callable[..., Any], supplied: Collection[str] = ()) -> tuple[list[str], dict[str, Any]]:
    """The keys that a section for `target` must have, and the others with their defaults."""
    parameters = {name: one for name, one in _parameters(target)[0].items() if name not in supplied}
    required = [name for name, one in parameters.items() if one.default is _EMPTY]
    return required, Checker()._fill(parameters, False, {}, "")


def _parameters(target: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named parameters of `target`, and whether it takes any other name.

    A constructor's `**kwargs` is taken to go to its base class, so that it does not swallow misspelt keys.
    """
    functions: list[Any] = [target]
    if isinstance(target, type):
        functions = [vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base)]
    found: dict[str, inspect.Parameter] = {}
    is_open = False
    for function in functions:
        listed = list(inspect.signature(function).parameters.values())[isinstance(target, type) :]
        for parameter in listed:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                if function is not functions[0] and parameter.default is _EMPTY:
                    continue  # The subclass may well pass this one itself.
                found.setdefault(parameter.name, parameter.replace(annotation=_annotation(parameter, function)))
        is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in listed)
        if not is_open:
            break
    if dataclasses.is_dataclass(target):
        for field in dataclasses.fields(target):
            if field.default_factory is not dataclasses.MISSING:
                found[field.name] = found[field.name].replace(default=field.default_factory())
    return found, is_open


def _annotation(parameter: inspect.Parameter, function: Any) -> Any:
    if not isinstance(parameter.annotation, str):
        return Any if parameter.annotation is _EMPTY else parameter.annotation
    holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        return typing.get_type_hints(holder, vars(sys.modules[function.__module__]), include_extras=True)["value"]
    except (NameError, KeyError, TypeError):  # A name that only type checkers import.
        return Any


def _options(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def section_class(annotation: Any) -> Any:
    """Return the dataclass that `annotation` is or allows, or None if the key is not a nested section."""
    return next((option for option in _options(annotation) if dataclasses.is_dataclass(option)), None)


def _nearest_key(name: str, parameters: Mapping[str, inspect.Parameter], prefix: str) -> str:
    for parent, parameter in parameters.items():
        if (subsection := section_class(parameter.annotation)) and name in _parameters(subsection)[0]:
            return f"Did you mean '{prefix}{parent}.{name}'?"
    return suggest(name, parameters)


def _mismatch(annotation: Any, value: Any) -> str | None:
    """What `value` should be, if it does not fit `annotation`. Nothing is coerced: "8" is not 8."""
    if not _is_json(value):
        return "should be a finite JSON value"
    try:
        pydantic.TypeAdapter(tuple[annotation], config=_ANY_CLASS).validate_json(json.dumps([value]), strict=True)
    except pydantic.ValidationError as error:
        # An option such as Tensor, in torch's `lr: float | Tensor`, cannot be written in a config.
        errors = [item for item in error.errors() if item["type"] not in ("is_instance_of", "needs_python_object")]
        wishes = dict.fromkeys(item["msg"].removeprefix("Input ") for item in errors or error.errors())
        return " or ".join(wishes).replace(" or should be ", " or ")
    return None


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return True


def _show(value: Any) -> str:
    text = json.dumps(value, default=repr, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
