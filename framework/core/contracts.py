"""Checks what users' code returns at the extension points, where a wrong shape could still give a plausible number."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from framework.core.errors import UserError


def checked_call(method: Callable[..., object], shape: Sequence[int], meaning: str, *arguments: object) -> Tensor:
    """Return `method(*arguments)`, or raise a UserError unless that is a tensor of `shape`, which holds `meaning`."""
    result = method(*arguments)
    if not isinstance(result, Tensor) or result.shape != tuple(shape):
        advice = " Leave out any .mean() or .sum(): the trainer averages over the whole step." if shape else ""
        raise broken_contract(method, result, f"{meaning}, as a tensor of shape {tuple(shape)}", advice)
    return result


def checked_metrics(method: Callable[[], object]) -> Mapping[str, Any]:
    """Return `method()`, or raise a UserError unless that maps names to values."""
    result = method()
    if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
        raise broken_contract(method, result, 'a dict from names to numbers, such as {"accuracy": 0.5}')
    return result


def broken_contract(method: object, result: object, expected: str, advice: str = "") -> UserError:
    """Return the error for a `method` that gave `result` in place of what `expected` describes."""
    name = getattr(method, "__qualname__", type(method).__name__)
    found = f"a tensor of shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
    return UserError(f"{name} returned {found}. It must return {expected}.{advice}")
