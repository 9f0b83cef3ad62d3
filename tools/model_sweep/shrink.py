"""Builds a tiny random model of any type, from that type's default config."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto import modeling_auto

from model_sweep.sizes import DEPTH_KEYS, FIRST_UNUSED_TOKEN, LAYER_INDEX_KEYS, LIMITS, OVERRIDES, REQUIRED

Settings = dict[str, Any]
MAX_PARAMETERS = 60_000_000
_COMMON_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def model_types() -> list[str]:
    """Return every causal and image-text model type of the installed transformers."""
    image_text = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *image_text})


def has_towers(model_type: str) -> bool:
    """Return whether this is an image-text type."""
    return model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def auto_class(model_type: str) -> type[AutoModelForCausalLM | AutoModelForImageTextToText]:
    """Return the class that builds the whole model, with its other towers if it has any."""
    return AutoModelForImageTextToText if has_towers(model_type) else AutoModelForCausalLM


def tiny_model(model_type: str, config: PretrainedConfig | None = None) -> PreTrainedModel:
    """Return a model with one layer of each kind, whose weights are far enough from their start to show a mistake."""
    config = config or tiny_config(model_type)
    with torch.device("meta"):
        parameters = auto_class(model_type).from_config(copy.deepcopy(config)).num_parameters()
    if parameters > MAX_PARAMETERS:
        raise ValueError(f"the shrunken config still has {parameters:,} parameters")
    torch.manual_seed(0)
    model = auto_class(model_type).from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # A state that decays at once would hide a wrong one.
                parameter.uniform_(-4, -1)
            elif parameter.is_floating_point():
                parameter.add_(0.08 * torch.randn_like(parameter))
    return model


def tiny_config(model_type: str) -> PretrainedConfig:
    """Return the type's default config, with every size lowered."""
    config_class = CONFIG_MAPPING[model_type]
    settings = _shrink(config_class().to_dict(), itertools.count(FIRST_UNUSED_TOKEN))
    if "is_decoder" in settings:  # Encoders such as BERT are causal only when told so.
        settings["is_decoder"] = True
    return config_class.from_dict(settings)


def _shrink(default: Settings, unused_tokens: Iterator[int]) -> Settings:
    settings = _with_fewer_layers(default)
    settings.pop("per_layer_config", None)  # The config works it out again.
    for key, value in settings.items():
        if isinstance(value, dict) and ("model_type" in value or key.endswith("_config")):
            settings[key] = _shrink(value, unused_tokens)
        elif value is None and key in REQUIRED:
            settings[key] = LIMITS[key]
        elif key in _COMMON_TOKENS and value is not None:
            settings[key] = _COMMON_TOKENS[key]
        elif key.endswith(("_token_id", "_token_index")) and isinstance(value, int):
            settings[key] = next(unused_tokens)
        else:
            settings[key] = _lowered(key, value)
    if "kv_lora_rank" in settings:  # Latent attention has as many key heads as query heads, and rotates part of each.
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        if default.get("head_dim") == default.get("qk_rope_head_dim"):
            settings["head_dim"] = settings.get("qk_rope_head_dim")
    elif "num_key_value_heads" in default and default["num_key_value_heads"] == default.get("num_attention_heads"):
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if "vocab_size" in settings:
        _split_rotary_frequencies(settings)
    return settings | copy.deepcopy(OVERRIDES.get(default.get("model_type", ""), {}))


def _lowered(key: str, value: object) -> object:
    if isinstance(value, dict):
        return {name: _lowered(name, inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_lowered(key.removesuffix("_per_layer") if key not in LIMITS else key, inner) for inner in value]
    return min(value, LIMITS[key]) if key in LIMITS and type(value) is int else value


def _with_fewer_layers(default: Settings) -> Settings:
    """Keep the first layer of each kind, and two layers at least. The lists with an entry for each layer follow."""
    depth_keys = [key for key in DEPTH_KEYS if type(default.get(key)) is int]
    if not depth_keys:
        return dict(default)
    depth = default[depth_keys[0]]
    lists = {key: value for key, value in default.items() if isinstance(value, list)}
    indices = {key: value for key, value in lists.items() if key in LAYER_INDEX_KEYS}
    per_layer = {key: value for key, value in lists.items() if len(value) == depth and key not in indices}
    kinds = [
        [value[layer] for value in per_layer.values()] + [layer in value for value in indices.values()]
        for layer in range(depth)
    ]
    kept = sorted({kinds.index(kind) for kind in kinds})
    if len(kept) < 2:
        kept = list(range(min(2, depth)))
    return {
        **default,
        **dict.fromkeys(depth_keys, len(kept)),
        **{key: [value[layer] for layer in kept] for key, value in per_layer.items()},
        **{key: [new for new, old in enumerate(kept) if old in value] for key, value in indices.items()},
    }


def _split_rotary_frequencies(settings: Settings) -> None:
    """Share a head's frequencies among time, height and width. Models that do not know images ignore this."""
    rope = settings.get("rope_parameters")
    if not isinstance(rope, dict) or "rope_type" not in rope:
        return
    fraction = rope.get("partial_rotary_factor") or 1.0
    frequencies = int((settings.get("head_dim") or LIMITS["head_dim"]) * fraction) // 2
    rope["mrope_section"] = [frequencies // 3, frequencies // 3, frequencies - 2 * (frequencies // 3)]
