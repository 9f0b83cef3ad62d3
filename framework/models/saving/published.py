"""Completes an export with what its base model's files hold and training never loaded.

That is a multimodal model's towers and processor, and the layers for multi-token prediction, which transformers skips.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from torch import Tensor

from framework.core import BaseModel, Tokenizer, UserError, first_line
from framework.core.files import read_json_file, write_json_file
from framework.core.hub import Location
from framework.core.private.transformers_names import weight_conversions
from framework.models.folder import FindFile, read_settings, stored_tensors, tensor_headers
from framework.models.notes import Note
from framework.models.saving.older_readers import add_older_config_keys
from framework.models.towers import all_tower_names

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
        dequantized_towers: The towers' tensors if the files are quantized, since an export cannot copy those.
    """

    weights: list[Path]
    left_out: list[str]
    processor: dict[str, bytes]
    chat_templates: list[object]
    config: dict[str, Any]
    dequantized_towers: dict[str, Tensor] | None

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Copies of a model share it, since it may hold large tensors.

    def tensors(self) -> dict[str, Tensor]:
        """Return all tensors of `weights` by name, memory-mapped."""
        try:
            return dict(stored_tensors(self.weights))
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"the export needs the files of the model that the run started from ({first_line(error)}). Put them "
                "back, or run `espalier export` with --model."
            ) from None


_FILES: Note[PublishedFiles] = Note("espalier_published_files")


def remember_published_files(
    model: BaseModel,
    location: Location,
    holds_all_weights: bool = False,
    dequantized_towers: dict[str, Tensor] | None = None,
    find_processor: FindFile | None = None,
) -> None:
    """Note on a model that was just loaded what its files hold and it does not.

    Small files are read now, so that an export depends neither on them nor on a hub that was reached hours before.
    With `holds_all_weights`, as for a model that the caller has built, the files of weights are left alone.
    `find_processor` finds the processor's files, which an adapter may have of its own.
    """
    find = location.file
    weights = [] if holds_all_weights else location.weight_files()
    if not (all_tower_names(model) or _predicts_several_tokens(model, weights)):
        weights = []
    state = model.state_dict(keep_vars=True)
    left_out = [name for name, _ in stored_tensors(weights) if _loaded_as(name, model, state)[0] not in state]
    processor = {name: path.read_bytes() for name in _PROCESSOR_FILES if (path := (find_processor or find)(name))}
    templates: list[object] = [_template_in(find(name)) for name in (*_TEMPLATE_HOLDERS, "tokenizer_config.json")]
    if jinja := find("chat_template.jinja"):
        templates.append(jinja.read_text(encoding="utf-8"))
    config = {} if holds_all_weights else read_settings(find("config.json"))
    _FILES.set(model, PublishedFiles(weights, left_out, processor, templates, config, dequantized_towers))


def carry_published_files(model: BaseModel, reloaded: BaseModel) -> None:
    """Give a model that was loaded again what the run's own `model` has remembered since its start."""
    if _FILES.get(model) and _FILES.get(reloaded):
        _FILES.set(reloaded, _FILES.get(model))
    if hasattr(model, "generation_config"):
        reloaded.generation_config = model.generation_config


def left_out_tensors(model: BaseModel) -> dict[str, Tensor]:
    """Return the tensors that an export would copy from the files of a transformers model, by name."""
    files = _FILES.get(model)
    if files is None or not files.left_out or files.dequantized_towers is not None:
        return {}
    published = files.tensors()
    return {name: published[name] for name in files.left_out if name in published}


def processor_chat_template(find: FindFile) -> str | None:
    """Return the chat template in the processor's JSON files, which a tokenizer does not read, if they have one."""
    return next(filter(None, (_template_in(find(name)) for name in _TEMPLATE_HOLDERS)), None)


def save_weights(model: BaseModel, folder: Path) -> None:
    """Write a transformers model's config and weights, with those that were left in its files, bit for bit."""
    files = _FILES.get(model)
    for name in model.config.sub_configs:  # transformers updates only the outer config's dtype.
        if (part := getattr(model.config, name)) is not None:
            part.dtype = model.dtype
    if files is None or not files.weights:
        model.save_pretrained(folder)
    elif files.dequantized_towers is not None:
        model.save_pretrained(folder, state_dict=files.dequantized_towers | model.state_dict())
    else:
        tensors = _with_trained_weights(files.tensors(), model)
        model.save_pretrained(folder, state_dict=tensors, save_original_format=False)
    add_older_config_keys(folder, model.config, files.config if files else {})


def save_processor(model: BaseModel, tokenizer: Tokenizer, folders: Iterable[Path]) -> None:
    """Write the processor's files into each folder, with the run's chat template if it brought one of its own."""
    files = _FILES.get(model)
    if files is None:
        return
    template = tokenizer.chat_template
    for folder, (name, content) in itertools.product(folders, files.processor.items()):
        path = folder / name
        path.write_bytes(content)
        if isinstance(template, str) and template not in files.chat_templates and _template_in(path):
            write_json_file(path, {**read_json_file(path), "chat_template": template})


def _template_in(path: Path | None) -> str | None:
    return read_settings(path).get("chat_template")


def _predicts_several_tokens(model: BaseModel, weights: Iterable[Path]) -> bool:
    is_configured = bool(getattr(model.config, "num_nextn_predict_layers", None))
    return is_configured or any(name.startswith("mtp.") for name, _, _ in tensor_headers(weights))


def _with_trained_weights(published: dict[str, Tensor], model: BaseModel) -> dict[str, Tensor]:
    """Return the `published` tensors, with the model's present value in place of each one that it has loaded."""
    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict(keep_vars=True)
    tensors = {}
    placed = set()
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


def _loaded_as(name: str, model: BaseModel, state: dict[str, Tensor]) -> tuple[str, bool]:
    """Return the model's name for the tensor `name` of its files, and whether loading did more than rename it."""
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = weight_conversions(model)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    own_name, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
    if own_name not in state and name in state:
        return name, False
    return own_name, converter is not None
