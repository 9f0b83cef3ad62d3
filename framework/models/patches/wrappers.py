"""Puts the wrappers of `models/forward/`, which compile, recompute and tile, around stock forward passes."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from torch import nn

from framework.models.layers import decoder_layers
from framework.models.patches.replace import replace_forward, replacing

Wrapper = TypeVar("Wrapper", bound=Callable[..., object])


def wrap_layers(model: nn.Module, wrap: Callable[[nn.Module], Wrapper]) -> list[Wrapper]:
    """Replace the forward pass of each decoder layer with what `wrap` returns for that layer, and return those."""
    wrappers = {layer: wrap(layer) for layer in decoder_layers(model)}
    for layer, wrapper in wrappers.items():
        replace_forward(layer, wrapper)
    return list(wrappers.values())


@contextmanager
def wrapping_forwards(wrappers: Mapping[nn.Module, Callable[..., object]]) -> Iterator[None]:
    """Inside the block, each module calls its wrapper, with its present forward pass as a first argument."""
    with ExitStack() as stack:
        for module, wrapper in wrappers.items():
            stack.enter_context(replacing(module, "forward", functools.partial(wrapper, module.forward)))
        yield
