"""Activation checkpointing: keep each decoder layer's input only, and run the layer again in backward."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from framework.core.device import Runtime
from framework.core.errors import ConfigError
from framework.models.lora import base_of


def decoder_layers(model: Any) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    named = getattr(base_of(model), "_no_split_modules", None) or ()
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    return layers or [module for module in model.modules() if type(module).__name__ in named]


def enable_recomputation(model: Any) -> None:
    """transformers' own switch acts in training mode only, which would tie it to dropout."""
    layers = decoder_layers(model)
    if not layers:
        raise ConfigError("train.activation_checkpointing: this model does not mark its layers. Set it to false.")
    for layer in layers:
        if getattr(layer.forward, "func", None) is not _recomputed:
            layer.forward = functools.partial(_recomputed, layer.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)


def activations_fit(model: Any, runtime: Runtime, tokens: int) -> bool:
    """Whether the activations of `tokens` tokens take under half the memory that gradients and Adam's state leave."""
    config = base_of(model).config.get_text_config()
    width = model.get_input_embeddings().weight.shape[1]
    inner = getattr(config, "intermediate_size", None)
    inner = inner if isinstance(inner, int) else 4 * width
    # A Llama layer keeps about ten tensors of the model's width and four of the MLP's.
    per_token = len(decoder_layers(model)) * (10 * width * 4 + 4 * inner * runtime.dtype.itemsize)
    state = 3 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    return tokens * per_token <= max(0, runtime.free_memory() - state) / 2
