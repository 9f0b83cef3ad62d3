"""Adds LoRA adapters through peft, and looks inside models that have one."""

import functools
import inspect
import re
from typing import Any

from torch import nn

from framework.core.config.schema import ALL_LINEAR, Lora
from framework.core.errors import ConfigError, first_line, suggest

# peft refuses these layers in these model types, since a fused Mamba kernel may read their weights.
_MAMBA_TYPES = "falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"
_MAMBA_LAYERS = "out_proj", "conv1d"


def unadaptable_layers(model: Any) -> list[str]:
    """Return the names of the layers on which an adapter would fail, or would never be used and so never train."""
    is_mamba = getattr(getattr(model, "config", None), "model_type", None) in _MAMBA_TYPES
    names = []
    for prefix, parent in model.named_modules():
        for name, child in parent.named_children():
            # Some routers subclass the linear layer and return several tensors, to which peft cannot add.
            is_router = isinstance(child, nn.Linear) and type(child).__name__.endswith("Router")
            is_bypassed = isinstance(child, nn.Linear | nn.Conv1d) and name in _never_called(type(parent))
            if is_router or is_bypassed or (is_mamba and name in _MAMBA_LAYERS):
                names.append(f"{prefix}.{name}" if prefix else name)
    return names


@functools.cache
def _never_called(cls: Any) -> set[str]:
    """Return the children whose weights a module class computes with, and which it never calls."""
    try:
        # Asking for the source of the class would parse its whole file.
        methods = [method for name, method in vars(cls).items() if name != "__init__"]
        source = "".join(inspect.getsource(method) for method in [cls.forward, *methods] if inspect.isfunction(method))
    except (OSError, TypeError):  # A class that was defined in a notebook has no source.
        return set()
    read = re.findall(r"self\.(\w+)\.weight\b(?!\.(?:data|device|dtype|shape)\b| = )", source)
    return {name for name in read if f"self.{name}(" not in source}


def check_targets(model: Any, targets: str | list[str]) -> None:
    """Raise a ConfigError unless each of `targets`, a list of layer names or one regular expression, matches a layer.

    peft accepts a list in which any one name matches, so a misspelt layer would silently stay frozen.
    """
    if targets == ALL_LINEAR:
        return
    names = [name for name, module in model.named_modules() if getattr(module, "weight", None) is not None]
    last_parts = {name.rpartition(".")[2] for name in names}
    unadaptable = unadaptable_layers(model)
    if isinstance(targets, str):
        patterns = {targets: targets}
    else:
        patterns = {target: rf"(.*\.)?{re.escape(target)}" for target in targets}
    for target, pattern in patterns.items():
        try:
            found = any(re.fullmatch(pattern, name) for name in names)
        except re.error as error:
            raise ConfigError(f"model.lora.target_modules: not a regular expression ({error}).") from None
        if not found:
            hint = f'Write it as a list: ["{target}"].' if target in last_parts else suggest(target, last_parts)
            raise ConfigError(f"model.lora.target_modules: the model has no layer '{target}'. {hint}")
        if unusable := [name for name in unadaptable if re.fullmatch(pattern, name)]:
            raise ConfigError(
                f"model.lora.target_modules: '{target}' names {unusable[0]}, where an adapter cannot train, because "
                "the model does not call it as a plain layer. Leave it out."
            )


def add_lora(model: Any, lora: Lora, task: str = "CAUSAL_LM") -> Any:
    """Add a new adapter to `model` in place, and return the peft model around it. `task` is peft's task type."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    config = LoraConfig(
        task_type=task,
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=lora.target_modules,
        exclude_modules=(unadaptable_layers(model) or None) if lora.target_modules == ALL_LINEAR else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise ConfigError(f"model.lora.target_modules: {first_line(error)} Name other layers.") from None


def has_adapter(model: Any) -> bool:
    """Return whether this is a peft model, without importing peft."""
    return hasattr(model, "get_base_model")


def base_model_of(model: Any) -> Any:
    """Return the transformers model inside a peft model, with its adapted layers, or else `model` itself."""
    return model.get_base_model() if has_adapter(model) else model
