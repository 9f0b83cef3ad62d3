"""LoRA on a multimodal model, where an adapter must keep out of the towers, here and in plain peft."""

import copy
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from framework.config.lora import ALL_LINEAR, Lora
from framework.core import BaseModel, Model
from framework.models.loading.adapter_tensors import fill_adapter, for_language_model
from framework.models.loading.tensor_account import TensorAccount
from framework.models.lora import add_lora
from framework.models.patches.hub_kernels import import_bitsandbytes
from framework.models.towers import hiding_towers, renamed, text_class_renames, tower_names, tower_pattern


def add_new_adapter(model: BaseModel, lora: Lora, task: str) -> Model:
    """Add a new adapter to the language model of any transformers model, and return the peft model around it."""
    with hiding_towers(model):
        adapted = add_lora(model, published_lora(model, lora), task)
    return _excluding_towers(adapted)


def add_configured_adapter(model: BaseModel, settings: Mapping[str, Any]) -> Model:
    """Add a new adapter with all of peft's `settings`, as its `adapter_config.json` would hold them."""
    from peft import LoraConfig, get_peft_model

    with hiding_towers(model):
        import_bitsandbytes()
        adapted = get_peft_model(model, LoraConfig.from_peft_type(**settings))
    return _excluding_towers(adapted)


def load_adapter(
    model: BaseModel, settings: Mapping[str, Any], tensors: Mapping[str, Tensor], account: TensorAccount
) -> Model:
    """Put a saved adapter onto any transformers model, for training, and return the peft model around it.

    Args:
        model: The adapter's base model.
        settings: The content of its `adapter_config.json`.
        tensors: Its tensors, under their saved names.
        account: Decides on those that fit no layer.
    """
    from peft import LoraConfig, get_peft_model

    tensors = for_language_model(model, tensors, account)
    own = {"inference_mode": False, "base_model_name_or_path": model.name_or_path}
    config = LoraConfig.from_peft_type(**copy.deepcopy(dict(settings)) | own)
    with hiding_towers(model), warnings.catch_warnings():
        if text_class_renames(model):
            config.target_modules = _published_targets(model, config.target_modules)
            config.target_parameters = _published_targets(model, config.target_parameters)
            config.exclude_modules = _published_targets(model, config.exclude_modules)
            config.modules_to_save = _published_targets(model, config.modules_to_save)
            config.alpha_pattern = _published_patterns(model, config.alpha_pattern or {})
            config.rank_pattern = _published_patterns(model, config.rank_pattern or {})
            warnings.filterwarnings("ignore", "You have passed exclude_modules")  # peft finds no towers to exclude.
        import_bitsandbytes()
        adapted = get_peft_model(model, config)
        fill_adapter(adapted, tensors, account)
    return _excluding_towers(adapted)


def published_lora(model: BaseModel, lora: Lora) -> Lora:
    """Return `lora` with its targets in the model's names, if they were written for the text-only class."""
    return replace(
        lora,
        target_modules=_published_targets(model, lora.target_modules),
        target_parameters=_published_targets(model, lora.target_parameters),
    )


def _published_patterns(model: BaseModel, patterns: Mapping[str, float]) -> dict[str, float]:
    """Return the same values for the same layers, given peft's regular expressions for the end of a layer's name."""
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    published: dict[str, float] = {}
    for key, value in patterns.items():
        layers = _matched_only_in_text_class(model, re.compile(rf"(.*\.)?({key})"), names)
        for own_key in [re.escape(name) for name in layers] or [key]:
            published.setdefault(own_key, value)  # peft takes the first that matches.
    return published


def _matched_only_in_text_class(model: BaseModel, pattern: re.Pattern[str], names: list[str]) -> list[str]:
    """Return the `names` whose spelling in the text-only class matches, or none if any of them matches as it is."""
    if any(map(pattern.fullmatch, names)):
        return []
    body = next(iter(text_class_renames(model).values()))
    return [name for name in names if name.startswith(body) and pattern.fullmatch(f"model.{name[len(body) :]}")]


def _published_targets(model: BaseModel, targets: str | list[str] | set[str] | None) -> Any:
    """Return peft's `targets`, which are names or one regular expression, in the model's own names."""
    renames = text_class_renames(model)
    if not targets or targets == ALL_LINEAR or not renames:
        return targets
    names = [name for name, _ in model.named_modules()]
    if not isinstance(targets, str):
        # A target also matches the end of a name, as `model.layers.0.mlp` does in `language_model.model.layers.0.mlp`.
        return type(targets)(
            target if any(name.endswith(f".{target}") for name in names) else renamed(target, renames)
            for target in targets
        )
    try:
        return _matched_only_in_text_class(model, re.compile(targets), names) or targets
    except re.error:  # `check_targets` reports this.
        return targets


def _excluding_towers(adapted: Model) -> Model:
    """Exclude the towers in the adapter's config. Plain peft sees them, and a name such as `q_proj` matches there."""
    model = adapted.get_base_model()
    config = adapted.active_peft_config
    if not tower_names(model):
        return adapted
    others = config.exclude_modules or []
    patterns = [others] if isinstance(others, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(others)]
    if not any(tower_pattern(model) in pattern for pattern in patterns):
        patterns.append(tower_pattern(model))
    config.exclude_modules = "|".join(patterns)
    if config.modules_to_save:  # These match the end of any name, and peft excludes nothing from them.
        saved = [name for name, module in model.named_modules() if hasattr(module, "original_module")]
        config.modules_to_save = saved or None
    return adapted
