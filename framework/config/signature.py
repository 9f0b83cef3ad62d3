"""Reads from the signature of a class or function which keys its config section takes."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

_NAMED_KINDS = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


class Signature(NamedTuple):
    """The arguments that can be passed by name.

    Attributes:
        parameters: The parameters by name, with their annotations evaluated. One that has no annotation has `Any`.
        takes_any_key: Whether other names are accepted too, through `**kwargs`.
    """

    parameters: dict[str, inspect.Parameter]
    takes_any_key: bool


def read_signature(target: Callable[..., object]) -> Signature:
    """Return the signature of a function, or of a class's constructor.

    A constructor's `**kwargs` is taken to go to its base class, so that it does not swallow misspelt keys.
    """
    parameters: dict[str, inspect.Parameter] = {}
    takes_any_key = False
    for depth, function in enumerate(_constructors(target) if isinstance(target, type) else [target]):
        declared = list(inspect.signature(function).parameters.values())
        for parameter in declared[1:] if isinstance(target, type) else declared:  # Without `self`.
            # A subclass may well pass a required argument of its base itself.
            if parameter.kind in _NAMED_KINDS and (depth == 0 or parameter.default is not parameter.empty):
                parameters.setdefault(parameter.name, parameter.replace(annotation=_annotation(parameter, function)))
        takes_any_key = any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared)
        if not takes_any_key:
            break
    if dataclasses.is_dataclass(target):
        for field in dataclasses.fields(target):
            if field.default_factory is not dataclasses.MISSING and field.name in parameters:
                parameters[field.name] = parameters[field.name].replace(default=field.default_factory())
    return Signature(parameters, takes_any_key)


def _constructors(target: type) -> list[Callable[..., None]]:
    """Return the `__init__` of each class that defines its own, from `target` up to its last base before `object`."""
    return [constructor for base in target.__mro__[:-1] if (constructor := vars(base).get("__init__"))]


def union_members(annotation: object) -> tuple[Any, ...]:
    """Return the types of a union, or any other annotation alone."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def section_class(annotation: object) -> type | None:
    """Return the dataclass that `annotation` is or allows, or None if the key is not a nested section."""
    classes = [member for member in union_members(annotation) if isinstance(member, type)]
    return next((member for member in classes if dataclasses.is_dataclass(member)), None)


def _annotation(parameter: inspect.Parameter, function: Callable[..., object]) -> object:
    if not isinstance(parameter.annotation, str):
        return Any if parameter.annotation is parameter.empty else parameter.annotation
    # Each is evaluated alone, so that one name which only type checkers import does not spoil the others.
    # `get_type_hints` looks a class's names up in its `__module__`.
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}, "__module__": function.__module__})
    try:
        return typing.get_type_hints(holder, include_extras=True)["value"]
    except (NameError, KeyError, TypeError):
        return Any
