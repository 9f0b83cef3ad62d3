"""Adds LoRA adapters through peft, and looks inside models that have one."""

import re
from typing import Any

from framework.core.config.schema import ALL_LINEAR, Lora
from framework.core.errors import ConfigError, first_line, suggest


def check_targets(model: Any, targets: str | list[str]) -> None:
    """Raise a ConfigError unless each of `targets`, a list of layer names or one regular expression, matches a layer.

    peft accepts a list in which any one name matches, so a misspelt layer would silently stay frozen.
    """
    if targets == ALL_LINEAR:
        return
    names = [name for name, module in model.named_modules() if getattr(module, "weight", None) is not None]
    last_parts = {name.rpartition(".")[2] for name in names}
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
