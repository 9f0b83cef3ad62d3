"""The ways in which stock code is replaced. No other file assigns a `forward`, a `__class__` or a library's global."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType, ModuleType
from typing import Any

from torch import nn

_ABSENT = object()


def replace_class(module: nn.Module, subclass: type[nn.Module]) -> None:
    """Make `module` an instance of `subclass`. Its weights, its hooks and its name in the model stay."""
    module.__class__ = subclass


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Give this one module another forward pass, which is called without `self`."""
    module.forward = forward


def replace_forward_with_method(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Give this one module another forward pass, which is called with `self`.

    Use this inside a layer that may be compiled. With any callable but a method, each layer would get its own graph.
    """
    replace_forward(module, MethodType(forward, module))


def replace_global(file: ModuleType, name: str, value: object) -> None:
    """Replace a global of a library's file, for every model in the process and for good."""
    setattr(file, name, value)


def replaced_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Return the forward pass that any code has given this one module, or None if it has its class's."""
    return _own_attribute(module, "forward", None)


@contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    """Inside the block, give an object, a class or a Python module this attribute of its own."""
    before = _own_attribute(owner, name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _own_attribute(owner: object, name: str, default: object) -> Any:
    return vars(owner).get(name, default)
