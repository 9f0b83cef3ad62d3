"""Activation checkpointing: keep each decoder layer's input only, and run the layer again in backward."""

import contextvars
import copy
import functools
from collections.abc import Callable, MutableMapping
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
    layer = keeping_context(_with_keywords(forward, kwargs))
    # torch's determinism check compares shapes, and would fail on weights that ZeRO-3 has released meanwhile.
    return checkpoint(layer, *args, use_reentrant=False, determinism_check="none")


def _with_keywords(forward: Callable[..., Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """Bind `kwargs`, such that a second run finds their mappings as the first run did, and changes only copies.

    Layers that share keys and values pass them on in a mapping, whose entries a later layer may replace.
    """
    mappings = {name: copy.copy(value) for name, value in kwargs.items() if isinstance(value, MutableMapping)}
    if not mappings:
        return functools.partial(forward, **kwargs)
    first_run = [kwargs]

    def run(*args: Any) -> Any:
        if first_run:
            return forward(*args, **first_run.pop())
        return forward(*args, **kwargs | {name: copy.copy(mapping) for name, mapping in mappings.items()})

    return run
