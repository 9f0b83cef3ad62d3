"""Lets a method or a class declare a property that the framework may take a shortcut on.

A declaration belongs to the very function or class that carries it, and is not inherited. A user's override or
subclass therefore gets the general path, which is always right, unless it makes the same declaration.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeVar

T = TypeVar("T")
_ATTRIBUTE = "_declared_capabilities"


class Capability(Enum):
    LINEAR = auto()
    """The method passes every model output on to the loss with one and the same constant factor."""
    CACHEABLE = auto()
    """The class gives the same result for the same input and settings, so the result may be kept for later runs."""
    AS_CONFIGURED = auto()
    """The method builds the model that the config describes, so its memory can be estimated before it is loaded."""
    STANDARD_EXPORT = auto()
    """The method writes only the weights that transformers and peft save, so what it would leave out is known."""
    IGNORES_MEGATRON_SECTION = auto()
    """The strategy class never reads the config's `megatron` section, so sizes given there are a mistake."""


def declares(*capabilities: Capability) -> Callable[[T], T]:
    """Return a decorator that gives a function or a class these capabilities."""

    def decorate(target: T) -> T:
        setattr(target, _ATTRIBUTE, frozenset(capabilities))
        return target

    return decorate


def has_capability(target: Any, capability: Capability) -> bool:
    """Return whether this function, bound method or class has itself declared `capability`."""
    return capability in getattr(target, "__dict__", {}).get(_ATTRIBUTE, ())
