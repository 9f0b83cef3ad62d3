"""Lets a method or a class declare a property that the framework may take a shortcut on.

A declaration belongs to the very function or class that carries it, and is not inherited. A user's override or
subclass therefore gets the general path, which is always right, unless it makes the same declaration.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import TypeVar

T = TypeVar("T")
_ATTRIBUTE = "_declared_capabilities"


class Capability(Enum):
    """A property that a method or a class can declare.

    Attributes:
        LINEAR: The method passes every model output on to the loss with one and the same constant factor.
        CACHEABLE: The class gives the same result for the same input and settings, so later runs may reuse it.
        AS_CONFIGURED: The method builds the model that the config describes, so its memory can be estimated before
            it is loaded.
        STANDARD_EXPORT: The method writes only the weights that transformers and peft save, so what it would leave
            out is known.
        IGNORES_MEGATRON_SECTION: The strategy class never reads the config's `megatron` section, so sizes given
            there are a mistake.
    """

    LINEAR = auto()
    CACHEABLE = auto()
    AS_CONFIGURED = auto()
    STANDARD_EXPORT = auto()
    IGNORES_MEGATRON_SECTION = auto()


def declares(*capabilities: Capability) -> Callable[[T], T]:
    """Return a decorator that gives a function or a class these capabilities."""

    def decorate(target: T) -> T:
        setattr(target, _ATTRIBUTE, frozenset(capabilities))
        return target

    return decorate


def has_capability(target: object, capability: Capability) -> bool:
    """Return whether this function, bound method or class has itself declared `capability`."""
    return capability in getattr(target, "__dict__", {}).get(_ATTRIBUTE, ())
