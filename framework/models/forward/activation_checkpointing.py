"""Activation checkpointing: keep each decoder layer's input only, and run the layer again in backward."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from framework.core.errors import ConfigError
from framework.models.layers import decoder_layers


def enable_activation_checkpointing(model: Any) -> None:
    """Make each layer recompute its activations in backward. A second call changes nothing.

    transformers' switch for this acts in training mode only, which would tie it to dropout.
    """
    layers = decoder_layers(model)
    if not layers:
        raise ConfigError("train.activation_checkpointing: this model does not mark its layers. Set it to false.")
    for layer in layers:
        if getattr(layer.forward, "func", None) is not _recomputed:
            layer.forward = functools.partial(_recomputed, layer.forward)


def keeping_context(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` bound to the present context variables, such as the token tree, for its second run."""
    return functools.partial(contextvars.copy_context().run, function)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    layer = keeping_context(functools.partial(forward, **kwargs))
    # torch's determinism check compares shapes, and would fail on weights that ZeRO-3 has released meanwhile.
    return checkpoint(layer, *args, use_reentrant=False, determinism_check="none")
