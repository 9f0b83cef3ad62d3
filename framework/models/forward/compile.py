"""`train.compile`: the decoder layers go through torch.compile, once for all lengths. Attention stays outside."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from framework.models.forward.attention import is_tree
from framework.models.layers import decoder_layers

BACKEND = "inductor"
# Each layer is compiled with and without gradients, in training and evaluation, and the first has another input.
_VARIANTS = 32


def enable_compilation(model: Any) -> Callable[[], None]:
    """Returns the function that undoes it."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _VARIANTS)
    plain = {layer: layer.forward for layer in decoder_layers(model)}
    for layer, forward in plain.items():
        layer.forward = functools.partial(_forward, torch.compile(forward, dynamic=True, backend=BACKEND), forward)

    def undo() -> None:
        for layer, forward in plain.items():
            layer.forward = forward

    return undo


def _forward(compiled: Callable[..., Any], plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Generation has a cache and changing shapes, and is not compiled."""
    return (compiled if any(map(is_tree, (*args, *kwargs.values()))) else plain)(*args, **kwargs)
