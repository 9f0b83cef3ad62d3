"""Completes an export with what its base model's files hold and training never loaded.

That is a multimodal model's towers and processor, and the layers for multi-token prediction, which transformers skips.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from framework.core.errors import UserError, first_line
from framework.core.files import read_json_file, write_json_file
from framework.core.hub import Location
from framework.models.saving.older_readers import add_older_config_keys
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
    "LICENSE",  # It is no processor's, but is copied in the same way.
)


@dataclass(frozen=True)
class PublishedFiles:
    """The local files of the model that a run started from.

    Attributes:
        weights: The files that hold tensors, if they hold any that the model does not.
        left_out: The names of those tensors.
        processor: The content of the processor's files, by name.
        chat_templates: The templates that came with the model, for its tokenizer and for its processor.
        config: The content of `config.json`.
    """

    weights: list[Path]
    left_out: list[str]
    processor: dict[str, bytes]
    chat_templates: list[Any]
    config: dict[str, Any]


class _SharedTensors(dict[str, Tensor]):
    def __deepcopy__(self, memo: Any) -> "_SharedTensors":
        return self


def keep_dequantized_towers(model: Any, detached: Any) -> None:
    """Keep the towers of a model that was just dequantized, since an export cannot take them from quantized files.

    `detached` is a copy of the model, without weights, whose towers have been detached.
    """
    towers = {name: tensor.clone() for name, tensor in model.state_dict().items() if is_in_tower(detached, name)}
    vars(model)[_DEQUANTIZED] = _SharedTensors(towers)


def remember_published_files(model: Any, location: Location, holds_all_weights: bool = False) -> None:
    """Note on a model that was just loaded what its files hold and it does not.

    Small files are read now, so that an export depends neither on them nor on a hub that was reached hours before.
    With `holds_all_weights`, as for a model that the caller has built, the files of weights are left alone.
    """
    find, weights, left_out = location.file, [] if holds_all_weights else location.weight_files(), []
    if weights and (tower_names(model) or _predicts_several_tokens(model, weights)):
        state = model.state_dict(keep_vars=True)
        left_out = [name for name, _ in _stored_tensors(weights) if _loaded_as(name, model, state)[0] not in state]
    else:
        weights = []
    processor = {name: path.read_bytes() for name in _PROCESSOR_FILES if (path := find(name))}
    templates = [_template_in(find(name)) for name in (*_TEMPLATE_HOLDERS, "tokenizer_config.json")]
    if jinja := find("chat_template.jinja"):
        templates.append(jinja.read_text(encoding="utf-8"))
    config = read_json_file(path) if not holds_all_weights and (path := find("config.json")) else {}
    vars(model)[_FILES] = PublishedFiles(weights, left_out, processor, templates, config)


def carry_published_files(model: Any, reloaded: Any) -> None:
    """Give a model that was loaded again what the run's own `model` has remembered since its start."""
    if _FILES in vars(model) and _FILES in vars(reloaded):
        vars(reloaded)[_FILES] = vars(model)[_FILES]
    if hasattr(model, "generation_config"):
        reloaded.generation_config = model.generation_config


def left_out_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that an export would copy from the files of a transformers model."""
    files = vars(model).get(_FILES)
    if files is not None and files.left_out and _DEQUANTIZED not in vars(model):
        published = _published_tensors(files)
        yield from ((name, published[name]) for name in files.left_out if name in published)


def processor_chat_template(find: Find) -> str | None:
    """Return the chat template in the processor's JSON files, which a tokenizer does not read, if they have one."""
    return next(filter(None, (_template_in(find(name)) for name in _TEMPLATE_HOLDERS)), None)


def save_weights(model: Any, folder: Path) -> None:
    """Write a transformers model's config and weights, with those that were left in its files, bit for bit."""
    files = vars(model).get(_FILES)
    for name in model.config.sub_configs:  # transformers updates only the outer config's dtype.
        if (part := getattr(model.config, name)) is not None:
            part.dtype = model.dtype
    if files is None or not files.weights:
        model.save_pretrained(folder)
    elif (towers := vars(model).get(_DEQUANTIZED)) is not None:
        model.save_pretrained(folder, state_dict=towers | model.state_dict())
    else:
        tensors = _with_trained_weights(_published_tensors(files), model)
        model.save_pretrained(folder, state_dict=tensors, save_original_format=False)
    add_older_config_keys(folder, model.config, files.config if files else {})


def save_processor(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write the processor's files. If the run brought a chat template of its own, the processor gets that too."""
    files = vars(model).get(_FILES)
    if files is None:
        return
    template = tokenizer.chat_template
    for name, content in files.processor.items():
        (path := folder / name).write_bytes(content)
        if isinstance(template, str) and template not in files.chat_templates and _template_in(path):
            write_json_file(path, {**read_json_file(path), "chat_template": template})


def _published_tensors(files: PublishedFiles) -> dict[str, Tensor]:
    try:
        return dict(_stored_tensors(files.weights))
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"the export needs the files of the model that the run started from ({first_line(error)}). Put them back, "
            "or run `espalier export` with --model."
        ) from None


def _template_in(path: Path | None) -> Any:
    content = read_json_file(path) if path else None
    return content.get("chat_template") if isinstance(content, dict) else None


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
