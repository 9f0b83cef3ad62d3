"""Finds a stock model's repeated layers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from framework.models.lora import base_model_of


def decoder_layers(model: Any) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    named = getattr(base_model_of(model), "_no_split_modules", None) or ()
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    return layers or [module for module in model.modules() if type(module).__name__ in named]


def layer_list(model: Any) -> Any:
    """The `ModuleList` of the layers, or None if they lie in none or in several."""
    layers = set(decoder_layers(model))
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and layers.intersection(m)]
    return lists[0] if len(lists) == 1 else None


def replace_hidden(module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
    """Apply `function` to the hidden states before every call of `module`."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (function(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": function(kwargs["hidden_states"])}

    module.register_forward_pre_hook(hook, with_kwargs=True)
