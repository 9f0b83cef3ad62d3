"""Builds a tiny image-text model together with its family's stock processor, so that their sizes and tokens agree."""

import copy
import importlib
import inspect
import json
import re
import sys
from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from PIL import Image
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from model_sweep.image_sizes import CONFIGS, IMAGE_POSITIONS, IMAGE_VOCABULARY, MARKS, PROCESSORS, RELATIVES, SCALERS
from model_sweep.shrink import Settings, tiny_config, tiny_model
from model_sweep.sizes import VOCABULARY
from model_sweep.tokenizer import byte_tokenizer

_PATCHES = 4
"""A tile has this many patches along each side."""
_COUNTS = "image_seq_len", "image_seq_length", "num_image_tokens"
_TRIAL_COUNT = 16
_PARTS = "image_processor", "tokenizer"


def save_with_processor(model_type: str, folder: Path) -> Any:
    """Write a tiny model and its processor's files into `folder`, and return the processor."""
    config = _config(model_type)
    name = PROCESSOR_MAPPING_NAMES[RELATIVES.get(model_type, model_type)]
    kind = _processor_class(name)
    tower = getattr(config, "vision_config", config)
    scaler = _scaler(model_type, tower)
    own = _own_settings(kind, tower) | PROCESSORS.get(model_type, {})
    counts = [key for key in _COUNTS if key in inspect.signature(kind).parameters and key not in own]
    processor = _processor(kind, scaler, own | dict.fromkeys(counts, _TRIAL_COUNT))
    _set_token_ids(config, processor)
    model = tiny_model(model_type, config)
    if counts:
        own |= dict.fromkeys(counts, _features_per_tile(model, processor))
        processor = _processor(kind, scaler, own)
    model.generation_config.eos_token_id = processor.tokenizer.eos_token_id
    model.save_pretrained(folder)
    processor.tokenizer.save_pretrained(folder)
    scaler.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(own | {"processor_class": name}))
    return processor


def _config(model_type: str) -> PretrainedConfig:
    def enlarged(settings: Settings) -> Settings:
        for key, value in settings.items():
            if isinstance(value, dict):
                enlarged(value)
            elif "vocab_size" in str(key) and value == VOCABULARY:
                settings[key] = IMAGE_VOCABULARY
            elif key == "max_position_embeddings":
                settings[key] = IMAGE_POSITIONS
        return settings

    small = tiny_config(model_type)
    settings = enlarged(small.to_dict())
    tower = settings.get("vision_config") or {}
    if "image_size" in tower and isinstance(tower.get("patch_size"), int):
        side = _PATCHES * tower["patch_size"]
        tower["image_size"] = side if isinstance(tower["image_size"], int) else [side, side]
    for path, value in CONFIGS.get(model_type, {}).items():
        section, _, key = path.rpartition(".")
        (settings[section] if section else settings)[key] = copy.deepcopy(value)
    return type(small).from_dict(settings)


def _processor_class(name: str) -> Any:
    kind = getattr(transformers, name)
    if not getattr(kind, "is_dummy", False):
        return kind
    # Pixtral's processor imports a function from the image processor that needs torchvision.
    needed = kind.__module__.replace(".processing_", ".image_processing_")
    sys.modules[needed] = importlib.import_module(needed.replace("processing_", "processing_pil_"))
    try:
        return getattr(importlib.import_module(kind.__module__), name)
    finally:
        del sys.modules[needed]


def _scaler(model_type: str, tower: Any) -> Any:
    """Return the family's image processor, which makes few and small tiles with the tower's patches."""
    names = IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type) or IMAGE_PROCESSOR_MAPPING_NAMES[RELATIVES[model_type]]
    backend = "torchvision" if find_spec("torchvision") and "torchvision" in names else "pil"
    if backend not in names:
        raise ImportError("it needs torchvision")
    kind = getattr(transformers, names[backend])
    default = kind().to_dict()
    patch = _side(getattr(tower, "patch_size", None) or default.get("patch_size") or 16)
    side = _PATCHES * patch
    settings: Settings = {
        "patch_size": patch,
        "temporal_patch_size": getattr(tower, "temporal_patch_size", None),
        "merge_size": getattr(tower, "spatial_merge_size", None),
        "image_grid_pinpoints": _pinpoints(side),
        "max_patches": 4,
    }
    for key in "size", "crop_size", "max_image_size":
        size = default[key] if isinstance(default.get(key), dict) else {}
        is_area = (size.get("longest_edge") or 0) > 10_000
        areas = {"shortest_edge": side**2, "longest_edge": 9 * side**2}
        settings[key] = areas if is_area else {name: side for name, value in size.items() if value}
    chosen = {key: value for key, value in settings.items() if value and default.get(key)}
    return kind(**chosen | SCALERS.get(model_type, {}))


def _side(size: Any) -> int:
    return size if isinstance(size, int) else next(iter(size.values() if isinstance(size, dict) else size))


def _pinpoints(side: int) -> list[list[int]]:
    return [[side, 2 * side], [2 * side, side], [2 * side, 2 * side]]


def _own_settings(kind: type, tower: Any) -> Settings:
    patch = getattr(tower, "patch_size", None)
    takes_patch = patch and "patch_size" in inspect.signature(kind).parameters
    return {"patch_size": _side(patch)} if takes_patch else {}


def _tokenizer(kind: type) -> PreTrainedTokenizerFast:
    """Return a tokenizer with each special token that the processor's source spells out, or reads from a tokenizer."""
    sources = {inspect.getsource(inspect.getmodule(one) or one) for one in kind.__mro__ if ".models." in one.__module__}
    source = "".join(sorted(sources))
    names = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source))
    names |= set(re.findall(r"attr\(tokenizer, .(\w+_token)\b", source))
    names -= {"pad_token", "bos_token", "eos_token", "add_bos_token", "add_eos_token"}
    spelled = re.findall(r"<[|\uff5c]?[\w▁/-]+[|\uff5c]?>|\[IMG\w*\]|\]<\][\w ]+\[>\[", source)
    fixed = dict(re.findall(r'self\.(\w+_token) = "([^"]+)"$', source, re.MULTILINE))
    named = {name: fixed.get(name, f"<|{name}|>") for name in sorted(names)}
    return byte_tokenizer(named, sorted(set(spelled) - {"<s>", "</s>"}))


def _processor(kind: Any, scaler: Any, own: Settings) -> Any:
    """Put the processor together without its parts for video and audio, and give it a template that shows images."""
    unused: Settings = {
        name: scaler if name == "video_processor" else {} for name in kind.get_attributes() if name not in _PARTS
    }
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    with mock.patch.object(sys.modules[kind.__module__], "num2words", str, create=True):
        processor = lenient(image_processor=scaler, tokenizer=_tokenizer(kind), **unused, **own)
    template = processor.tokenizer.chat_template.replace("MARK", _mark(processor))
    processor.chat_template = processor.tokenizer.chat_template = template
    return processor


def _mark(processor: Any) -> str:
    """Return what the family's chat template writes for an image."""
    token = str(getattr(processor, "image_placeholder_token", None) or processor.image_token)
    return MARKS.get(type(processor).__name__, "{}").format(token)


def _one_image(processor: Any) -> Any:
    return processor(text=[_mark(processor)], images=[[Image.new("RGB", (64, 64))]], return_tensors="pt")


def _set_token_ids(config: Any, processor: Any) -> None:
    for key in config.to_dict():
        if key.endswith("_token_id") and isinstance(value := getattr(processor, key, None), int):
            setattr(config, key, value)
    tokens = Counter(_one_image(processor)["input_ids"][0].tolist())
    # Where no token is more frequent than the others, the placeholder has its usual name.
    usual = getattr(processor.tokenizer, "image_token_id", None) or getattr(processor, "image_token_id", None)
    special = [token for token in tokens if token >= VOCABULARY]
    config.image_token_id = max(special, key=lambda token: (tokens[token], token == usual))


@torch.no_grad()
def _features_per_tile(model: PreTrainedModel, processor: Any) -> int:
    inputs = _one_image(processor)
    encode: Callable[..., Any] = model.base_model.get_image_features
    takes = inspect.signature(encode).parameters
    features = encode(**{name: value for name, value in inputs.items() if name in takes}).pooler_output
    rows = sum(part.shape[:-1].numel() for part in features)
    return rows * _TRIAL_COUNT // int((inputs["input_ids"] == model.config.image_token_id).sum())
