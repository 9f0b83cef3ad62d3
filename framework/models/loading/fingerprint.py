"""Hashes everything in a model that decides its output."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.core.runtime import distributed
from framework.models.lora import base_model_of, has_adapter
from framework.models.towers import tower_names

# These settings say where the model came from and how it is run, not what it computes.
_IGNORED_SETTINGS = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


@dataclass(frozen=True)
class Fingerprint:
    """Two SHA-256 hashes of a model, in hexadecimal. Checkpoints and the reference table's file names store them."""

    weights: str
    """The hash of the tensors' values alone. It outlasts upgrades of transformers that rename tensors or settings."""
    whole: str
    """The hash of the values, their names and the model's settings."""


def fingerprint(model: Any, quantization: Any = None) -> Fingerprint:
    """Return the fingerprint of an unsharded transformers or peft model. All ranks must call this, and share the work.

    A new LoRA adapter computes nothing yet, so a model has the same fingerprint with one as without. `quantization`
    describes how the weights are about to be quantized, and counts as a setting.
    """
    base = base_model_of(model)
    tensors = {name.replace(".base_layer", ""): tensor for name, tensor in base.state_dict().items()}
    settings = _deciding(base.config.to_dict())
    if tower_names(base):  # Each part of a multimodal model has such settings too.
        settings |= {name: _deciding(settings[name]) for name in base.config.sub_configs if settings.get(name)}
    if quantization:
        settings["quantization"] = quantization
    if has_adapter(model):
        adapter = {name: tensors.pop(name) for name in list(tensors) if ".lora_" in name}
        is_trained = any(tensor.any() for name, tensor in adapter.items() if ".lora_A." not in name)
        if is_trained:
            tensors |= adapter
            settings["lora_scaling"] = [layer.scaling for layer in base.modules() if hasattr(layer, "lora_A")]
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        found = distributed.map_across_ranks(lambda part: list(pool.map(_digest, part)), list(tensors.values()))
    digests = dict(zip(tensors, found, strict=True))
    return Fingerprint(weights=_hash(sorted(set(digests.values()))), whole=_hash([settings, sorted(digests.items())]))


def _deciding(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _IGNORED_SETTINGS}


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _digest(tensor: Tensor) -> str:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.float()  # A model that is mapped in its files' dtype must hash as it does in fp32.
    return hashlib.sha256(tensor.contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()
