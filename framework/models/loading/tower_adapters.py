"""LoRA on a multimodal model, where an adapter must keep out of the towers, here and in plain peft."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from safetensors import safe_open

from framework.config.lora import ALL_LINEAR, Lora
from framework.core.console import warn
from framework.core.hub import Location
from framework.models.lora import add_lora
from framework.models.towers import (
    PEFT_PREFIX,
    hiding_towers,
    is_in_tower,
    renamed,
    text_class_renames,
    tower_names,
    tower_pattern,
)


def add_new_adapter(model: Any, lora: Lora, task: str) -> Any:
    """Add a new adapter to the language model of any transformers model, and return the peft model around it."""
    with hiding_towers(model):
        adapted = add_lora(model, published_lora(model, lora), task)
    _exclude_towers(adapted.active_peft_config, model)
    return adapted


def add_configured_adapter(model: Any, settings: Mapping[str, Any]) -> Any:
    """Add a new adapter with all of peft's `settings`, as its `adapter_config.json` would hold them."""
    from peft import LoraConfig, get_peft_model

    with hiding_towers(model):
        adapted = get_peft_model(model, LoraConfig.from_peft_type(**settings))
    _exclude_towers(adapted.active_peft_config, model)
    return adapted


def load_adapter(model: Any, location: Location) -> Any:
    """Load a saved adapter onto any transformers model, for training, and return the peft model around it."""
    from peft import LoraConfig, PeftModel

    if not text_class_renames(model):
        return PeftModel.from_pretrained(model, location.path, revision=location.pinned, is_trainable=True)
    _warn_of_adapted_towers(model, location)
    config = LoraConfig.from_pretrained(location.path, revision=location.pinned)
    with hiding_towers(model), warnings.catch_warnings():
        for field in ("target_modules", "target_parameters", "exclude_modules", "modules_to_save"):
            setattr(config, field, _published_targets(model, getattr(config, field)))
        for field in ("alpha_pattern", "rank_pattern"):
            setattr(config, field, _published_patterns(model, getattr(config, field) or {}))
        # peft would warn that it finds no towers to exclude, or to give their part of the adapter.
        towers = "|".join(map(re.escape, tower_names(model)))
        warnings.filterwarnings("ignore", "You have passed exclude_modules")
        warnings.filterwarnings(
            "ignore", rf"Found unexpected adapter keys: \[('{PEFT_PREFIX}({towers})\.[^']*',? ?)+\] "
        )
        adapted = PeftModel.from_pretrained(
            model,
            location.path,
            revision=location.pinned,
            is_trainable=True,
            config=config,
            key_mapping=text_class_renames(model),
        )
    _exclude_towers(adapted.active_peft_config, model)
    return adapted


def published_lora(model: Any, lora: Lora) -> Lora:
    """Return `lora` with its targets in the model's names, if they were written for the text-only class."""
    modules, parameters = (_published_targets(model, names) for names in (lora.target_modules, lora.target_parameters))
    return replace(lora, target_modules=modules, target_parameters=parameters)


def _published_patterns(model: Any, patterns: dict[str, Any]) -> dict[str, Any]:
    """Return the same values for the same layers, given peft's regular expressions for the end of a layer's name."""
    body = next(iter(text_class_renames(model).values()))
    names = [name for named in (model.named_modules(), model.named_parameters()) for name, _ in named]
    published: dict[str, Any] = {}
    for key, value in patterns.items():
        matches = re.compile(rf"(.*\.)?({key})").fullmatch
        in_text_class = [name for name in names if name.startswith(body) and matches(f"model.{name[len(body) :]}")]
        for own_key in [key] if any(map(matches, names)) or not in_text_class else map(re.escape, in_text_class):
            published.setdefault(own_key, value)  # peft takes the first that matches.
    return published


def _published_targets(model: Any, targets: Any) -> Any:
    if not targets or targets == ALL_LINEAR or not text_class_renames(model):
        return targets
    names, renames = [name for name, _ in model.named_modules()], text_class_renames(model)
    if not isinstance(targets, str):
        # A target also matches the end of a name, as `model.layers.0.mlp` does in `language_model.model.layers.0.mlp`.
        return type(targets)(
            target if any(name.endswith(f".{target}") for name in names) else renamed(target, renames)
            for target in targets
        )
    try:
        pattern = re.compile(targets)
    except re.error:  # `check_targets` reports this.
        return targets
    if any(map(pattern.fullmatch, names)):
        return targets
    body = next(iter(renames.values()))
    matches = [name for name in names if name.startswith(body) and pattern.fullmatch(f"model.{name[len(body) :]}")]
    return matches or targets


def _exclude_towers(config: Any, model: Any) -> None:
    """Exclude the towers from the adapter. Plain peft sees them, and a name such as `q_proj` would match there."""
    if not tower_names(model):
        return
    others = config.exclude_modules or []
    patterns = [others] if isinstance(others, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(others)]
    if not any(tower_pattern(model) in pattern for pattern in patterns):
        patterns.append(tower_pattern(model))
    config.exclude_modules = "|".join(patterns)
    if config.modules_to_save:  # These match the end of any name, and peft excludes nothing from them.
        saved = [name for name, module in model.named_modules() if hasattr(module, "original_module")]
        config.modules_to_save = saved or None


def _warn_of_adapted_towers(model: Any, location: Location) -> None:
    path = location.file("adapter_model.safetensors")
    if path is None:
        return
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            # An adapter whose second matrix is still zero changes nothing.
            if (
                is_in_tower(model, name.removeprefix(PEFT_PREFIX))
                and ".lora_A." not in name
                and file.get_tensor(name).any()
            ):
                warn(
                    f"the adapter '{location.name}' also changes a tower ({name}). That part is not loaded, and no "
                    "export will have it. To keep it, merge the adapter into its base model with peft first."
                )
                return
