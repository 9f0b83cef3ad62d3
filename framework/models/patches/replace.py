"""The ways in which stock code is replaced. No other file assigns a `forward`, a `__class__` or a library's global."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_ABSENT = object()


def replace_class(module: nn.Module, subclass: type[nn.Module]) -> None:
    """Make `module` an instance of `subclass`. Its weights, its hooks and its name in the model stay."""
    module.__class__ = subclass


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Give this one module another forward pass, which is called without `self`."""
    module.forward = forward


def replaced_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Return the forward pass that any code has given this one module, or None if it has its class's."""
    return vars(module).get("forward")


@contextmanager
def replacing(owner: object, name: str, value: object) -> Iterator[None]:
    """Inside the block, give an object, a class or a Python module this attribute of its own."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
