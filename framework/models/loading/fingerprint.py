"""Hashes everything in a model that decides its output."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.core import Model
from framework.core.runtime import distributed
from framework.core.user_code import describe_model_code
from framework.models.lora import base_model_of, has_adapter
from framework.models.saving.published import left_out_tensors
from framework.models.towers import all_tower_names

# These settings say where the model came from and how it is run, not what it computes.
_IGNORED_SETTINGS = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}
_ADAPTER_PARTS = ".lora_", ".modules_to_save.", ".trainable_tokens_"


@dataclass(frozen=True)
class Fingerprint:
    """SHA-256 hashes of a model, in hexadecimal. Checkpoints and the reference table's file names store them.

    Attributes:
        weights: The hash of the tensors' values alone. It outlasts upgrades of transformers that rename tensors or
            settings.
        whole: The hash of the values, their names and the model's settings.
        base: The hash of the values that an adapter does not hold. Without an adapter, it is `weights`.
        left_out: The hash of the tensors that stay in the model's files until the export, such as towers, if any.
        settings: The entries of the model's config that decide its output, as JSON values.
        code: The hashes of the user's own modules and hooks in the model.
    """

    weights: str
    whole: str
    base: str = ""
    left_out: str = ""
    settings: dict[str, Any] = field(default_factory=dict, compare=False)
    code: dict[str, str] = field(default_factory=dict, compare=False)


def fingerprint(model: Model, quantization: object = None, alone: bool = False) -> Fingerprint:
    """Return the fingerprint of an unsharded transformers or peft model. All ranks must call this, and share the work.

    A new LoRA adapter computes nothing yet, so a model has the same fingerprint with one as without. `quantization`
    describes how the weights are about to be quantized, and counts as a setting. With `alone`, only this rank calls it.
    """
    base = base_model_of(model)
    tensors = {name.replace(".base_layer", ""): tensor for name, tensor in base.state_dict().items()}
    settings = _deciding(base.config.to_dict())
    if all_tower_names(base):  # Each part of a multimodal model has such settings too.
        settings |= {name: _deciding(settings[name]) for name in base.config.sub_configs if settings.get(name)}
    described = json.loads(json.dumps(settings, default=str))
    if quantization:
        settings["quantization"] = quantization
    if has_adapter(model):
        adapter = {name: tensors.pop(name) for name in list(tensors) if ".lora_" in name}
        if any(tensor.any() for name, tensor in adapter.items() if ".lora_A." not in name):  # It has been trained.
            tensors |= adapter
            settings["lora_scaling"] = [layer.scaling for layer in base.modules() if hasattr(layer, "lora_A")]
    values = list(tensors.values())
    found = _digests(values) if alone else distributed.map_across_ranks(_digests, values)
    digests = dict(zip(tensors, found, strict=True))
    return Fingerprint(
        weights=_hash(sorted(set(digests.values()))),
        whole=_hash([settings, sorted(digests.items())]),
        base=_hash(sorted({digest for name, digest in digests.items() if not _is_in_adapter(model, name)})),
        left_out=left_out_hash(model) if alone else distributed.run_on_main(lambda: left_out_hash(model)),
        settings=described,
        code=describe_model_code(model),
    )


def left_out_hash(model: Model) -> str:
    """Return the hash of the tensors that an export of `model` would copy from its files now, or "" without any."""
    digests = sorted((name, _digest(tensor)) for name, tensor in left_out_tensors(base_model_of(model)).items())
    return _hash(digests) if digests else ""


def _digests(tensors: Iterable[Tensor]) -> list[str]:
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        return list(pool.map(_digest, tensors))


def _is_in_adapter(model: Model, name: str) -> bool:
    if not has_adapter(model):
        return False
    trains_biases = getattr(model.active_peft_config, "bias", "none") != "none"
    return any(part in name for part in _ADAPTER_PARTS) or (trains_biases and name.endswith("bias"))


def _deciding(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _IGNORED_SETTINGS}


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _digest(tensor: Tensor) -> str:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.float()  # A model that is mapped in its files' dtype must hash as it does in fp32.
    # `Tensor.numpy` would fix the storage's size for good, which `copy_out_of_files` takes for a file's mapping.
    return hashlib.sha256(np.from_dlpack(tensor.contiguous().view(-1).view(torch.uint8)).data).hexdigest()
