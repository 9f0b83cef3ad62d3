"""Finds the weights that a pass rounds to half precision, and keeps their small updates through that rounding.

A run moves each of them to a seeded point inside its cell (`ops/rounding.py`). It still rounds to the same value, so
the model starts unchanged. From then on, an update of a hundredth of a cell changes one entry in a hundred by a whole
cell, where it would otherwise change none. No pass does any work for this, and it holds under every strategy.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.core import Model, Precision
from framework.core.runtime.device import DTYPES
from framework.core.runtime.spill import spilled
from framework.models.layers import decoder_layers, is_plain_linear
from framework.models.lora import fused_experts, plain_name, unadaptable_layers
from framework.models.patches.rounding import round_lookups, widen_input
from framework.models.quantization.marks import copy_sharing_weights
from framework.ops.rounding import clusters_at_grid, lies_on_grid, round_keeping_updates, sample_of

# Some models compute a router that is a linear layer in fp32, outside autocast.
_ROUTER_NAMES = {"gate", "router", "wg", "classifier"}
# A model comes from one in half precision if this share of its weights shows that. The others may have been retrained.
_LEAST_SHARE = 0.05


def autocast_linears(layer: nn.Module) -> Iterator[Any]:
    """Yield each linear layer in a decoder layer that is sure to run under autocast."""
    bypassed = unadaptable_layers(layer)
    for name, module in layer.named_modules():
        if is_plain_linear(module) and name not in bypassed and not _ROUTER_NAMES.intersection(name.split(".")):
            yield module


def rounded_weights(model: Model) -> dict[str, nn.Parameter]:
    """Return by name the weights of the layers' products and of the output layer, which every pass rounds.

    An adapter's matrices are left out. They start at zero or off the grid, so rounding keeps their updates anyway.
    """
    found: set[Tensor] = set()
    for layer in decoder_layers(model):
        found.update(layer.get_parameter(name) for name in fused_experts(layer))
        for module in autocast_linears(layer):
            found.update(module.parameters(recurse=False))
    output_layer = model.get_output_embeddings()
    if output_layer is not None:
        found.update(module.weight for module in output_layer.modules() if is_plain_linear(module))
    return {name: weight for name, weight in model.named_parameters() if weight in found and ".lora_" not in name}


def published_precision(model: Model) -> Precision:
    """Return the precision that an unsharded model's weights come from, whatever dtype holds them now."""
    entries: Counter[Precision] = Counter()
    for weight in rounded_weights(model).values():
        entries[_precision_of(sample_of(weight))] += weight.numel()
    half: Precision = "fp16" if entries["fp16"] > entries["bf16"] else "bf16"
    return half if entries[half] > _LEAST_SHARE * entries.total() else "fp32"


def _precision_of(values: Tensor) -> Precision:
    # Dequantized weights repeat their digits, which would look like clusters wherever those lie.
    digits = np.unique(values.abs().frexp().mantissa.numpy())  # NumPy sorts many times as fast as torch.
    if not clusters_at_grid(torch.from_numpy(digits), torch.bfloat16):
        return "fp32"
    if lies_on_grid(values, torch.float16) and not lies_on_grid(values, torch.bfloat16):
        return "fp16"
    return "bf16"


def hides_updates(weight: Tensor, dtype: torch.dtype) -> bool:
    """Return whether `weight` is one in half precision plus updates that rounding to the nearest `dtype` would lose."""
    if weight.dtype != torch.float32:
        return False
    values = sample_of(weight)
    is_half = lies_on_grid(values, torch.bfloat16) or lies_on_grid(values, torch.float16)
    return not is_half and clusters_at_grid(values, dtype)


def without_dither(model: Model, precision: Precision, stays_fp32: bool) -> Model:
    """Return a copy of an unsharded model, with the values that passes in `precision` give its dithered weights.

    They move to the host in that dtype, unless the caller needs a model that `stays_fp32`.
    """
    copy = copy_sharing_weights(model)
    for name, weight in rounded_weights(copy).items():
        if weight.requires_grad:
            rounded = round_keeping_updates(weight, DTYPES[precision], plain_name(name))
            weight.data = spilled(rounded.float() if stays_fp32 else rounded.cpu())
    return copy


def round_tied_lookups(model: Model) -> None:
    """Make embeddings that share a trained output layer's weight round what they look up, and so drop its dither."""
    trained = {weight for weight in rounded_weights(model).values() if weight.requires_grad}
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight in trained:
            round_lookups(module)


def widen_output_norms(model: Model) -> bool:
    """Give fp32 inputs to the norms that follow a block, and return whether the model has any that lacked them.

    Such a norm answers in its input's dtype, and Gemma's answer with values that are far beyond fp16's range.
    """
    norms = [
        module
        for layer in decoder_layers(model)
        if hasattr(layer, "post_feedforward_layernorm") or hasattr(layer, "post_mlp_layernorm")
        for name, module in layer.named_children()
        if name.startswith("post_") and "RMSNorm" in type(module).__name__
    ]
    for norm in norms:
        norm.register_forward_pre_hook(widen_input)
    return bool(norms)
