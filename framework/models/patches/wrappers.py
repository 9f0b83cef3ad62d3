"""Puts the wrappers of `models/forward/`, which compile, recompute and tile, around stock forward passes."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from torch import nn

from framework.models.layers import decoder_layers
from framework.models.patches.replace import replace_forward, replacing

Wrapper = TypeVar("Wrapper", bound=Callable[..., object])


def wrap_layers(model: nn.Module, wrap: Callable[[nn.Module], Wrapper]) -> list[Wrapper]:
    """Replace the forward pass of each decoder layer with what `wrap` returns for that layer, and return those."""
    return wrap_modules(decoder_layers(model), wrap)


def wrap_modules(modules: Iterable[nn.Module], wrap: Callable[[nn.Module], Wrapper]) -> list[Wrapper]:
    """Do what `wrap_layers` does, for these modules."""
    wrappers = {module: wrap(module) for module in modules}
    for module, wrapper in wrappers.items():
        replace_forward(module, wrapper)
    return list(wrappers.values())


@contextmanager
def wrapping_forwards(wrappers: Mapping[nn.Module, Callable[..., object]]) -> Iterator[None]:
    """Inside the block, each module calls its wrapper, with its present forward pass as a first argument."""
    with ExitStack() as stack:
        for module, wrapper in wrappers.items():
            stack.enter_context(replacing(module, "forward", functools.partial(wrapper, module.forward)))
        yield
