"""Implements `train.compile`: compiles the decoder layers once for all lengths, and leaves attention uncompiled."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from framework.models.forward.attention import is_tree
from framework.models.layers import decoder_layers

BACKEND = "inductor"
# Each layer is compiled with and without gradients, in training and evaluation, and the first has another input.
_RECOMPILE_LIMIT = 32


def enable_compilation(model: Any) -> Callable[[], None]:
    """Compile the model's layers in place, and return a function that undoes that."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _RECOMPILE_LIMIT)
    eager = {layer: layer.forward for layer in decoder_layers(model)}
    for layer, forward in eager.items():
        layer.forward = functools.partial(_forward, torch.compile(forward, dynamic=True, backend=BACKEND), forward)

    def undo() -> None:
        for layer, forward in eager.items():
            layer.forward = forward

    return undo


def _forward(compiled: Callable[..., Any], eager: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Use the compiled layer for token trees only. Generation has a cache and changing shapes, so it runs eagerly."""
    forward = compiled if any(map(is_tree, (*args, *kwargs.values()))) else eager
    return forward(*args, **kwargs)
