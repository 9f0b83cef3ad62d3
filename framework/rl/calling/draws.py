"""Gives each call of the user's code random draws of its own, which no other call and no number of ranks changes."""

import inspect
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, wraps
from types import ModuleType
from typing import Any

import numpy as np
import torch

from framework.core.runtime.device import hashed_seed

_GENERATORS: dict[ModuleType, object] = {
    module: module.shuffle.__self__  # The object behind each of the module's functions.
    for module in (random, np.random)
}
_THREAD = threading.local()
_States = tuple[Any, Any, torch.Tensor]


def seed_from(*parts: int | str) -> int:
    """Return a seed below 2**31 that depends on `parts` alone."""
    return hashed_seed(*parts) >> 1


def is_global_draw(value: object) -> bool:
    """Return whether `value` is a function such as `random.choice`, which draws from a global generator."""
    owner = getattr(value, "__self__", None) if callable(value) else None
    return any(owner is generator for generator in _GENERATORS.values())


class SeededGenerators:
    """Seeds the global generators of `random`, NumPy and torch for a block. Entered again, it goes on where it was."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._own: _States | None = None

    def __enter__(self) -> None:
        self._outer = _states()
        if self._own is not None:
            _restore(self._own)
            return
        random.seed(self.seed)
        np.random.seed(self.seed)
        torch.default_generator.manual_seed(self.seed)

    def __exit__(self, *error: object) -> None:
        self._own = _states()
        _restore(self._outer)


class ThreadGenerators:
    """Gives a block on another thread the draws that `SeededGenerators` would, while `draws_by_thread` is in force."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    @cached_property
    def by_module(self) -> dict[ModuleType, object]:
        """The generator that stands in for that of each module."""
        return {random: random.Random(self.seed), np.random: np.random.RandomState(self.seed)}

    def __enter__(self) -> None:
        _THREAD.generators = self

    def __exit__(self, *error: object) -> None:
        _THREAD.generators = None


@contextmanager
def draws_by_thread() -> Iterator[None]:
    """Let the functions of `random` and `numpy.random` draw from a thread's `ThreadGenerators`, where it has them."""
    stock = [
        (module, name, function)
        for module, generator in _GENERATORS.items()
        for name, function in inspect.getmembers(module)
        if name in module.__all__ and (is_global_draw(function) or name == "seed") and hasattr(generator, name)
    ]
    for module, name, function in stock:
        setattr(module, name, _by_thread(module, name, function))
    try:
        yield
    finally:
        for module, name, function in stock:
            setattr(module, name, function)


def _by_thread(module: ModuleType, name: str, stock: Callable[..., object]) -> Callable[..., object]:
    @wraps(stock)
    def draw(*arguments: object, **options: object) -> object:
        own = getattr(_THREAD, "generators", None)
        return (stock if own is None else getattr(own.by_module[module], name))(*arguments, **options)

    return draw


def _states() -> _States:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def _restore(states: _States) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
