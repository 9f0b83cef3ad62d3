"""Converts between the JSON values of a checked config and its frozen sections."""

import dataclasses
import inspect
import typing
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from framework.config.fields import Component, frozen_json
from framework.config.signature import read_signature, union_members
from framework.core.secret import Secret

T = TypeVar("T")


def frozen_section(section_class: type[T], values: Mapping[str, Any]) -> T:
    """Return the dataclass `section_class` with the `values` that `Checker.section` has returned for it."""
    arguments = {}
    for name, parameter in read_signature(section_class).parameters.items():
        # The checker has reported a required key that is missing, and further checks go on without it.
        default = None if parameter.default is inspect.Parameter.empty else parameter.default
        arguments[name] = _frozen(parameter.annotation, values.get(name, default))
    return section_class(**arguments)


def _frozen(annotation: object, value: object) -> object:
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    members = union_members(annotation)
    if isinstance(value, dict):  # Of several kinds of section, it is the first whose required keys it has.
        members = tuple(sorted(members, key=lambda member: _lacks_required_key(member, value)))
    for member in members:
        if isinstance(value, list) and typing.get_origin(member) is tuple:
            return tuple(_frozen(typing.get_args(member)[0], item) for item in value)
        if isinstance(value, dict) and isinstance(member, type):
            if dataclasses.is_dataclass(member):
                return frozen_section(member, value)
            if issubclass(member, Component):
                return member(value)
    return frozen_json(value)


def _lacks_required_key(section_class: object, values: Mapping[str, Any]) -> bool:
    if not (isinstance(section_class, type) and dataclasses.is_dataclass(section_class)):
        return False
    parameters = read_signature(section_class).parameters
    return any(one.default is inspect.Parameter.empty and name not in values for name, one in parameters.items())


def is_kept_as_typed(annotation: object, may_be_section: bool = True) -> bool:
    """Return whether a value that fits `annotation` has that very type once it has been read from JSON and frozen."""
    origin = typing.get_origin(annotation)
    arguments = [argument for argument in typing.get_args(annotation) if argument is not ...]
    if origin is Annotated:
        return is_kept_as_typed(arguments[0], may_be_section=False)
    if len(members := union_members(annotation)) > 1:
        return all(is_kept_as_typed(member, may_be_section) for member in members)
    if origin in (list, tuple, dict):
        has_text_keys = origin is not dict or arguments[0] is str
        return has_text_keys and all(is_kept_as_typed(argument, may_be_section=False) for argument in arguments)
    if may_be_section and isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        return all(is_kept_as_typed(key.annotation) for key in read_signature(annotation).parameters.values())
    return origin is Literal or annotation in (bool, int, float, str, Secret, list, dict, None, type(None), Any)


def as_json(value: object) -> Any:
    """Return a copy of a section, or of any value in one, that is made of plain dicts and lists."""
    if dataclasses.is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value
