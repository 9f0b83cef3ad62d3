"""Finds the layers of a stock transformers model, and hooks into them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from framework.core.private.transformers_names import layer_class_names
from framework.models.lora import base_model_of
from framework.models.towers import all_tower_names, is_within

# The name under which `patches/experts.py` registers its forward pass of fused experts with transformers.
GROUPED_EXPERTS = "espalier_grouped"


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """Return the model's repeated transformer layers, also those of an encoder, or none if it does not mark them.

    The layers of a multimodal model's towers are left out.
    """
    from transformers.modeling_layers import GradientCheckpointingLayer

    base = base_model_of(model)
    modules = [module for name, module in base.named_modules() if not is_within(name, all_tower_names(base))]
    layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    return layers or [module for module in modules if type(module).__name__ in layer_class_names(base)]


def layer_list(model: nn.Module) -> Any:
    """Return the `ModuleList` that holds the layers, or None if there is not exactly one."""
    layers = set(decoder_layers(model))
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and layers.intersection(m)]
    return lists[0] if len(lists) == 1 else None


def is_plain_linear(module: object) -> bool:
    """Return whether this is exactly an `nn.Linear`, or GPT-2's `Conv1D`, which stores its weight transposed."""
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"


def uses_experts_interface(module: object) -> bool:
    """Return whether these are fused experts whose implementation transformers lets the caller choose."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def transform_input_states(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Apply `function` to the hidden states that `module` is given, before each of its calls."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        if args:
            return (function(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": function(kwargs["hidden_states"])}

    module.register_forward_pre_hook(hook, with_kwargs=True)
