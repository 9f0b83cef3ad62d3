"""Context variables carry what patched code needs, such as the token tree, past stock code that does not pass it on."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give the variable this value inside the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def keeping_context(function: Callable[..., T]) -> Callable[..., T]:
    """Return `function` bound to the present context variables, for a layer that runs again in backward."""
    return functools.partial(copy_context().run, function)
