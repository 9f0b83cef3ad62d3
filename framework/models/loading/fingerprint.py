"""A hash of everything in a model that decides its output."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.core.runtime import distributed
from framework.models.lora import base_model_of, has_adapter

# Where the model came from and how it is run, not what it computes.
_INCIDENTAL = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


@dataclass(frozen=True)
class Fingerprint:
    weights: str
    """The values alone. It outlasts upgrades of transformers, which rename tensors and add settings."""
    whole: str
    """The values, their names and the model's settings."""


def fingerprint(model: Any) -> Fingerprint:
    """A new LoRA adapter computes nothing yet, so a model has the same fingerprint with one as without."""
    base = base_model_of(model)
    tensors = {name.replace(".base_layer", ""): tensor for name, tensor in base.state_dict().items()}
    settings = {key: value for key, value in base.config.to_dict().items() if key not in _INCIDENTAL}
    if has_adapter(model):
        adapter = {name: tensors.pop(name) for name in list(tensors) if ".lora_" in name}
        if any(tensor.any() for name, tensor in adapter.items() if ".lora_A." not in name):
            tensors |= adapter
            settings["lora_scaling"] = [layer.scaling for layer in base.modules() if hasattr(layer, "lora_A")]
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        found = distributed.map_across_ranks(lambda part: list(pool.map(_digest, part)), list(tensors.values()))
    digests = dict(zip(tensors, found, strict=True))
    return Fingerprint(_hash(sorted(set(digests.values()))), _hash([settings, sorted(digests.items())]))


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _digest(tensor: Tensor) -> str:
    tensor = tensor.detach().cpu()
    tensor = tensor.float() if tensor.is_floating_point() else tensor
    return hashlib.sha256(tensor.contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()
