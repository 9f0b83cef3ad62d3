"""Finds the matrices of a model that `model.quantization` applies to. It needs no weights."""

import re
from typing import Any

from torch import nn

from framework.core import Model
from framework.core.private.transformers_names import modules_kept_in_fp32
from framework.models.layers import decoder_layers, is_plain_linear
from framework.models.lora import base_model_of, fused_experts, has_adapter, unadaptable_layers

# These include the fp32 scale that a block of 64 weights shares in 4 bits, and a row in int8.
BYTES_PER_WEIGHT = {"nf4": 1 / 2 + 4 / 64, "fp4": 1 / 2 + 4 / 64, "int8": 1 + 4 / 1024}
_ROUTER_NAMES = "gate", "router"


def quantizable_linears(model: Model) -> list[Any]:
    """Return the plain linear modules of the layers whose weights can be quantized.

    That leaves out what is trained beside an adapter, routers, whose rounding would send tokens to other experts, the
    modules that the model asks to keep in fp32, and those whose weights it reads without calling them.
    """
    base = base_model_of(model)
    in_layers: set[Any] = {module for layer in decoder_layers(model) for module in layer.modules()}
    left_out = {base.get_submodule(name) for name in unadaptable_layers(base)}
    for module in in_layers:
        if hasattr(module, "parameter_name"):  # peft adds this adapter to the matrix itself.
            left_out.add(module.get_base_layer())
        if hasattr(module, "experts"):
            routers = [child for name, child in module.named_children() if name in _ROUTER_NAMES]
            left_out.update(part for router in routers for part in router.modules())
    return [
        module
        for name, module in base.named_modules()
        if module in in_layers
        and is_plain_linear(module)
        and module not in left_out
        and "lora_" not in name
        and not (has_adapter(model) and module.weight.requires_grad)
        and not any(re.search(rf"(^|\.){pattern}($|\.)", name) for pattern in modules_kept_in_fp32(base))
    ]


def quantizable_experts(model: Model) -> dict[nn.Module, list[nn.Parameter]]:
    """Return each module of fused experts, with its stacks of matrices that are not trained beside an adapter."""
    experts: dict[nn.Module, list[nn.Parameter]] = {}
    for layer in decoder_layers(model):
        for name in fused_experts(layer):
            stack = layer.get_parameter(name)
            if not (has_adapter(model) and stack.requires_grad):
                experts.setdefault(layer.get_submodule(name.rpartition(".")[0]), []).append(stack)
    return experts
