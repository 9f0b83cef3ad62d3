"""Converts between the JSON values of a checked config and its frozen sections."""

import dataclasses
import inspect
import typing
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from framework.config.fields import Component
from framework.config.signature import read_signature, union_members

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
    for member in union_members(annotation):
        if isinstance(value, list) and typing.get_origin(member) is tuple:
            return tuple(_frozen(typing.get_args(member)[0], item) for item in value)
        if isinstance(value, dict) and isinstance(member, type):
            if dataclasses.is_dataclass(member):
                return frozen_section(member, value)
            if issubclass(member, Component):
                return member(value)
    return value


def as_json(value: object) -> Any:
    """Return a copy of a section, or of any value in one, that is made of plain dicts and lists."""
    if dataclasses.is_dataclass(value):
        return {field.name: as_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return value
