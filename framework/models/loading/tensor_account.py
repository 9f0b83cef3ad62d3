"""Accounts for the tensors in a model's files: each is loaded, or left out on purpose, or loading stops."""

import copy
import pickle
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from framework.core import BaseModel, ConfigError
from framework.core.hub import Location
from framework.models.patches.hub_kernels import refusing_kernel_downloads
from framework.models.towers import is_in_tower

_TENSOR_SUFFIXES = ".safetensors", ".bin", ".pt", ".pth"
# The files that transformers and peft load, and whole copies of those in another format, dtype or split.
_MAIN_FILE = re.compile(r"(model|pytorch_model(_fsdp)?|adapter_model|consolidated)([-.].*)?")
# A hub's repository is not listed, but asked for the files in which other trainers keep parts of a model.
_KNOWN_SIDE_FILES = "value_head.safetensors", "value_head.bin", "non_lora_trainables.bin"
# Masks that older releases of transformers saved, and what only pre-training used and no class loads any longer.
_UNUSED_BY_ALL = re.compile(
    r"(^|\.)((attn|attention)\.(masked_)?bias|causal_mask|inv_freq|pooler\..*|(lm|mask)_predictions\..*)$"
)
_QUANTIZATION_STATE = re.compile(r"_scales?(_inv)?$|_zero_point$|\.weight_format$")


@dataclass(frozen=True)
class TensorAccount:
    """Decides on the tensors of one model that nothing has loaded.

    Attributes:
        key: The config section that error messages name.
        name: The model's folder or hub id.
        ignored: The regular expressions of that section's `ignore_tensors`.
    """

    key: str
    name: str
    ignored: tuple[str, ...]

    def check_patterns(self) -> None:
        """Raise a ConfigError unless all of `ignored` are regular expressions."""
        for pattern in self.ignored:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ConfigError(
                    f"{self.key}.ignore_tensors: '{pattern}' is not a regular expression ({error}). Write .* for any "
                    "text."
                ) from None

    def ignores(self, tensor: str) -> bool:
        """Return whether the config allows the tensor of this name to be left out."""
        return any(re.search(pattern, tensor) for pattern in self.ignored)

    def require_none(self, unused: Iterable[str], advice: str) -> None:
        """Raise a ConfigError with `advice` if the config does not allow all `unused` tensors to be left out."""
        names = sorted(name for name in unused if not self.ignores(name))
        if not names:
            return
        kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*", name) for name in names)
        patterns = shlex.quote("|".join([*self.ignored, *kinds]))
        raise ConfigError(
            f"{self.key}.name_or_path: {len(names)} of the tensors in the files of '{self.name}' would not be used, "
            f"such as {names[0]}. {advice} To leave them out, set {self.key}.ignore_tensors={patterns}, which is "
            "--ignore-tensors for `espalier infer` and `espalier export`."
        )


def side_tensors(location: Location) -> dict[str, Tensor]:
    """Return the tensors that lie beside a model's or an adapter's weights, in files that neither library reads.

    A damaged file counts as one tensor, with the file's name.
    """
    if Path(location.path).is_dir():
        loaded = {path.name for path in location.weight_files()}
        files = (
            path for path in Path(location.path).glob("[!.]*") if path.suffix in _TENSOR_SUFFIXES and path.is_file()
        )
        paths = [path for path in sorted(files) if path.name not in loaded and not _MAIN_FILE.fullmatch(path.stem)]
    else:
        paths = [path for name in _KNOWN_SIDE_FILES if (path := location.file(name))]
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            tensors |= tensors_in(path)
        except SafetensorError:
            tensors[path.name] = torch.empty(0)
    return tensors


def tensors_in(path: Path, pattern: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield a file's tensors in whose names `pattern` is found. A pickle of a trainer's state, or of code, has none."""
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys() if re.search(pattern, name))  # noqa: SIM118
        return
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError):
        return
    named = {path.stem: content} if isinstance(content, Tensor) else content
    if isinstance(named, Mapping) and all(isinstance(tensor, Tensor) for tensor in named.values()):
        yield from ((name, tensor) for name, tensor in named.items() if re.search(pattern, name))


def unused_tensors(model: BaseModel, unexpected: Iterable[str], was_quantized: bool) -> list[str]:
    """Return those of transformers' `unexpected` tensors whose loss could make this another model than the published.

    The others are constants, what an export copies from the files, and the heads of pre-training, which a classifier or
    an embedding model replaces.
    """
    buffers = {name for name, _ in model.named_buffers()}
    names = [
        name
        for name in unexpected
        if not (name in buffers or _UNUSED_BY_ALL.search(name) or is_in_tower(model, name))
        and not (was_quantized and _QUANTIZATION_STATE.search(name))
        and not _predicts_further_tokens(model, name)
        and not (".lm_head." in f".{name}" and model.get_output_embeddings() is None)
    ]
    heads = _pretraining_heads(model) if names else ()
    return [name for name in names if not name.startswith(heads)]


def _predicts_further_tokens(model: BaseModel, name: str) -> bool:
    config = model.config.get_text_config()
    further = getattr(config, "num_nextn_predict_layers", None) or 0
    layers = [config.num_hidden_layers + number for number in range(further)]
    return ".mtp." in f".{name}" or any(f".layers.{layer}." in f".{name}" for layer in layers)


def _pretraining_heads(model: BaseModel) -> tuple[str, ...]:
    """Return how the names begin of what this type's language models have besides their body, and `model` has not."""
    import transformers

    kind = type(model.config)
    is_masked = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING
    own = transformers.MODEL_FOR_MASKED_LM_MAPPING if is_masked else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    mappings = own, transformers.MODEL_FOR_PRETRAINING_MAPPING
    heads: set[str] = set()
    for model_class in {mapping[kind] for mapping in mappings if kind in mapping} - {type(model)}:
        with torch.device("meta"), refusing_kernel_downloads():
            other = model_class(copy.deepcopy(model.config))
        heads |= {name for name, child in other.named_children() if child is not other.base_model}
    return tuple(f"{name}." for name in heads if not hasattr(model, name))
