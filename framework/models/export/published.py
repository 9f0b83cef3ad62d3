"""Completes an export with what its base model's files hold and training never loaded.

That is a multimodal model's towers and processor, and the layers for multi-token prediction, which transformers skips.
"""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from framework.core.errors import UserError, first_line
from framework.core.files import read_json_file
from framework.models.towers import is_in_tower, tower_names

Find = Callable[[str], Path | None]
"""Takes the name of a file in a model's folder, and returns its local path, or None if there is no such file."""

_FILES, _DEQUANTIZED = "espalier_published_files", "espalier_dequantized_towers"
_TEMPLATE_HOLDERS = "chat_template.json", "processor_config.json"
_PROCESSOR_FILES = (
    *_TEMPLATE_HOLDERS,
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


@dataclass(frozen=True)
class PublishedFiles:
    """The local files of the model that a run started from.

    Attributes:
        weights: The files that hold tensors.
        processor: The processor's files, by name.
        chat_templates: The templates that came with the model, for its tokenizer and for its processor.
    """

    weights: list[Path]
    processor: dict[str, Path]
    chat_templates: list[Any]


class _SharedTensors(dict[str, Tensor]):
    def __deepcopy__(self, memo: Any) -> "_SharedTensors":
        return self


def keep_dequantized_towers(model: Any, detached: Any) -> None:
    """Keep the towers of a model that was just dequantized, since an export cannot take them from quantized files.

    `detached` is a copy of the model, without weights, whose towers have been detached.
    """
    towers = {name: tensor for name, tensor in model.state_dict().items() if is_in_tower(detached, name)}
    vars(model)[_DEQUANTIZED] = _SharedTensors(towers)


def remember_published_files(model: Any, find: Find) -> None:
    """Note on a model that was just loaded where its files are, if they hold more than it does.

    They are looked up now, so that an export does not depend on a hub that was reached hours before.
    """
    weights = _weight_files(find)
    if not tower_names(model) and not _predicts_several_tokens(model, weights):
        return
    processor = {name: path.absolute() for name in _PROCESSOR_FILES if (path := find(name))}
    templates = [_template_in(find(name)) for name in (*_TEMPLATE_HOLDERS, "tokenizer_config.json")]
    if jinja := find("chat_template.jinja"):
        templates.append(jinja.read_text(encoding="utf-8"))
    vars(model)[_FILES] = PublishedFiles(weights, processor, templates)


def processor_chat_template(find: Find) -> str | None:
    """Return the chat template in the processor's JSON files, which a tokenizer does not read, if they have one."""
    return next(filter(None, (_template_in(find(name)) for name in _TEMPLATE_HOLDERS)), None)


def save_weights(model: Any, folder: Path) -> None:
    """Write a transformers model's config and weights, with those that were left in its files, bit for bit."""
    files = vars(model).get(_FILES)
    if files is None:
        model.save_pretrained(folder)
        return
    for name in model.config.sub_configs:  # transformers updates only the outer config's dtype.
        if (part := getattr(model.config, name)) is not None:
            part.dtype = model.dtype
    if (towers := vars(model).get(_DEQUANTIZED)) is not None:
        model.save_pretrained(folder, state_dict=towers | model.state_dict())
        return
    try:
        published = dict(_stored_tensors(files.weights))
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"the export needs the files of the model that the run started from ({first_line(error)}). Put them back, "
            "or run `espalier export` with --model."
        ) from None
    model.save_pretrained(folder, state_dict=_with_trained_weights(published, model), save_original_format=False)


def save_processor(model: Any, tokenizer: Any, folder: Path) -> None:
    """Copy the processor's files. If the run brought a chat template of its own, the processor gets that too."""
    files = vars(model).get(_FILES)
    if files is None:
        return
    template = tokenizer.chat_template
    for name, path in files.processor.items():
        if isinstance(template, str) and template not in files.chat_templates and _template_in(path):
            content = {**read_json_file(path), "chat_template": template}
            (folder / name).write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        else:
            shutil.copyfile(path, folder / name)


def _template_in(path: Path | None) -> Any:
    content = read_json_file(path) if path else None
    return content.get("chat_template") if isinstance(content, dict) else None


def _weight_files(find: Find) -> list[Path]:
    """Return the files from which transformers loads a model, which it looks for in this order."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if single := find(name):
            return [single.absolute()]
        if index := find(f"{name}.index.json"):
            return [
                index.absolute().parent / shard for shard in sorted(set(read_json_file(index)["weight_map"].values()))
            ]
    return []


def _predicts_several_tokens(model: Any, weights: Iterable[Path]) -> bool:
    if getattr(model.config, "num_nextn_predict_layers", None):
        return True
    for path in weights:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                if any(name.startswith("mtp.") for name in file.keys()):  # noqa: SIM118
                    return True
    return False


def _stored_tensors(paths: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and the memory-mapped value of each tensor in the files."""
    for path in paths:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
        else:
            # A pickle's tensors may share memory, which safetensors refuses.
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            yield from ((name, tensor.clone()) for name, tensor in tensors.items())


def _with_trained_weights(published: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Return the `published` tensors, with the model's present value in place of each one that it has loaded."""
    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict(keep_vars=True)
    tensors, placed = {}, set()
    for name, tensor in published.items():
        own_name, is_converted = _loaded_as(name, model, state)
        if own_name not in state:
            tensors[name] = tensor
        elif not is_converted:
            own = state[own_name]
            # Some files hold both names of a tied weight.
            tensors[name] = own.detach().clone() if id(own) in placed else own.detach()
            placed.add(id(own))
    # These were put together from several tensors, as fused experts are, or are new, as an untied output layer is.
    others = {}
    for name, own in state.items():
        if id(own) not in placed:
            others[name] = own.detach()
            placed.add(id(own))
    return tensors | {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, others).items()}


def _loaded_as(name: str, model: Any, state: dict[str, Tensor]) -> tuple[str, bool]:
    """Return the model's name for the tensor `name` of its files, and whether loading did more than rename it."""
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = getattr(model, "_weight_conversions", None) or []
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    own_name, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
    if own_name not in state and name in state:
        return name, False
    return own_name, converter is not None
