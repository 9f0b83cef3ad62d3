"""Reads from the signature of a class or function which keys its config section takes."""

import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

_NAMED_KINDS = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


class Signature(NamedTuple):
    """The arguments that can be passed by name."""

    parameters: dict[str, inspect.Parameter]
    """The parameters by name, with their annotations evaluated. One that has no annotation has `Any`."""
    takes_any_key: bool
    """Whether other names are accepted too, through `**kwargs`."""


def read_signature(target: Callable[..., Any]) -> Signature:
    """Return the signature of a function, or of a class's constructor.

    A constructor's `**kwargs` is taken to go to its base class, so that it does not swallow misspelt keys.
    """
    functions: list[Any] = [target]
    if isinstance(target, type):
        functions = [vars(base)["__init__"] for base in target.__mro__[:-1] if "__init__" in vars(base)]
    parameters: dict[str, inspect.Parameter] = {}
    takes_any_key = False
    for function in functions:
        declared = list(inspect.signature(function).parameters.values())
        if isinstance(target, type):
            declared = declared[1:]  # Without `self`.
        for parameter in declared:
            if parameter.kind not in _NAMED_KINDS:
                continue
            if function is not functions[0] and parameter.default is parameter.empty:
                continue  # The subclass may well pass this one itself.
            parameters.setdefault(parameter.name, parameter.replace(annotation=_annotation(parameter, function)))
        takes_any_key = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared)
        if not takes_any_key:
            break
    if dataclasses.is_dataclass(target):
        for field in dataclasses.fields(target):
            if field.default_factory is not dataclasses.MISSING:
                parameters[field.name] = parameters[field.name].replace(default=field.default_factory())
    return Signature(parameters, takes_any_key)


def union_members(annotation: Any) -> tuple[Any, ...]:
    """Return the types of a union, or any other annotation alone."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def section_class(annotation: Any) -> Any:
    """Return the dataclass that `annotation` is or allows, or None if the key is not a nested section."""
    return next((member for member in union_members(annotation) if dataclasses.is_dataclass(member)), None)


def _annotation(parameter: inspect.Parameter, function: Any) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    if not isinstance(parameter.annotation, str):
        return parameter.annotation
    # Each is evaluated alone, so that one name which only type checkers import does not spoil the others.
    holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        return typing.get_type_hints(holder, vars(sys.modules[function.__module__]), include_extras=True)["value"]
    except (NameError, KeyError, TypeError):
        return Any
