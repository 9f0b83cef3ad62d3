"""Writes the weights and the tokenizer of a model folder that plain transformers loads."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from framework.config import Export
from framework.core import BaseModel, Model, Precision, Tokenizer, UserError
from framework.core.runtime.device import DTYPES
from framework.core.runtime.spill import spilled
from framework.models.end_token import all_stop_tokens
from framework.models.half_precision import published_precision
from framework.models.lora import HAS_RESIZED_EMBEDDINGS, base_model_of, has_adapter, plain_name
from framework.models.patches.saving import merge_through, without_importing_deepspeed
from framework.models.quantization.marks import copy_sharing_weights, round_as_marked
from framework.models.saving.older_readers import save_tokenizer
from framework.models.saving.published import save_processor, save_weights
from framework.ops.rounding import round_keeping_updates

_DEFAULT_EXPORT = Export()


@dataclass(frozen=True)
class SettledExport(Export):
    """How a model is written, with nothing left to `auto`. LoRA's own matrices have the dtype `lora_dtype`."""

    dtype: Precision = "fp32"
    lora_dtype: Precision = "fp32"

    @classmethod
    def of(cls, how: Export, published: Precision) -> "SettledExport":
        """Settle `how` for a model that came in `published`. `auto` leaves LoRA in fp32, so that training can go on."""
        if how.dtype == "auto":
            return cls(how.merge_lora, published, "fp32")
        return cls(how.merge_lora, how.dtype, how.dtype)


def export_folders(model: Model, folder: Path) -> list[Path]:
    """Return the folders of an export. Each holds a model or an adapter that can be loaded by itself."""
    return [folder, folder / "adapter"] if has_adapter(model) else [folder]


@without_importing_deepspeed()
def save_model(model: Model, tokenizer: Tokenizer, folder: Path, how: Export = _DEFAULT_EXPORT) -> None:
    """Write the weights and the tokenizer, in the dtype that `how` names. `model` is not changed.

    An adapter goes to `folder/adapter`. `folder` itself gets the merged model or, without merging, the adapter again.
    Weights that are marked for quantization are written with the values that the quantized model computes with.
    Rounding keeps small updates.
    """
    if not isinstance(how, SettledExport):
        how = SettledExport.of(how, published_precision(model))
    if not has_adapter(model) and all(parameter.dtype == DTYPES[how.dtype] for parameter in model.parameters()):
        save_weights(model, folder)
        save_tokenizer(tokenizer, folder)
        return
    model = copy_sharing_weights(model)  # Each is replaced when its turn comes, so that none is held twice in fp32.
    for target in export_folders(model, folder):
        if has_adapter(model) and not (how.merge_lora and target == folder):
            trained = {
                name: _rounded(name, weight, how.lora_dtype if ".lora_" in name else how.dtype)
                for name, weight in model.named_parameters()
                if weight.requires_grad
            }
            model.save_pretrained(
                target,
                state_dict=model.state_dict() | trained,
                save_embedding_layers=bool(HAS_RESIZED_EMBEDDINGS.get(base_model_of(model))),
            )
        save_tokenizer(tokenizer, target)
    if has_adapter(model):
        if not how.merge_lora:
            return
        model = _merged(model, how.dtype)
    _round_in_place(model.named_parameters(), how.dtype)
    save_weights(model, folder)


def export_model(
    model: Model, tokenizer: Tokenizer, stop_tokens: Sequence[int], folder: str | Path, how: Export = _DEFAULT_EXPORT
) -> None:
    """Write a language model as a folder that transformers loads.

    Args:
        model: An unsharded transformers or peft model. It is not changed.
        tokenizer: The tokenizer to save beside it.
        stop_tokens: The ids at which generation is to stop, besides the model's end-of-sequence tokens.
        folder: Where to write. An adapter is also written to its subfolder `adapter`.
        how: The dtype, and whether to merge an adapter into the weights.
    """
    folder = Path(folder)
    save_model(model, tokenizer, folder, how)
    save_processor(base_model_of(model), tokenizer, export_folders(model, folder))
    generation = copy.deepcopy(model.generation_config)
    stops = all_stop_tokens(generation, *stop_tokens)
    if stops != all_stop_tokens(generation):
        generation.eos_token_id = stops
        for target in export_folders(model, folder):
            generation.save_pretrained(target)


def _rounded(name: str, tensor: Tensor, dtype: str) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.detach().cpu()
    rounded = round_keeping_updates(tensor, DTYPES[dtype], plain_name(name)).cpu()
    if dtype == "fp16" and rounded.isinf().any():
        raise UserError("a weight of this model is too large for fp16. Export it in bf16 or fp32.")
    return rounded


def _round_in_place(parameters: Iterable[tuple[str, Tensor]], dtype: str) -> None:
    for name, parameter in parameters:
        round_as_marked(parameter)
        parameter.data = spilled(_rounded(name, parameter, dtype))


def _merged(model: Model, dtype: str) -> BaseModel:
    """Merge the adapter in fp32 in host memory, a layer at a time, and round each layer to `dtype` at once."""
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_tied = head is not None and embeddings.weight is head.weight
    if is_tied and any(hasattr(layer, "base_layer") for layer in (embeddings, head)):
        # The weight is untied first, since merging one layer's adapter into it would change the other layer too.
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return merge_through(model, partial(_merge_and_round, dtype))


def merge_layer(layer: nn.Module, merge: Callable[[], None]) -> None:
    """Give an adapted layer weights of its own, in fp32 on the host, and call `merge`, which is peft's method."""
    for parameter in layer.parameters():
        round_as_marked(parameter)
        parameter.data = parameter.data.to("cpu", DTYPES["fp32"], copy=True)
    merge()


def _merge_and_round(
    dtype: str, name: str, layer: nn.Module, merge: Callable[..., None], *arguments: object, **options: object
) -> None:
    merge_layer(layer, partial(merge, *arguments, **options))
    base_layer = layer.get_submodule("base_layer")
    if not hasattr(base_layer, "base_layer"):  # Otherwise an inner adapter has yet to be merged.
        _round_in_place(base_layer.named_parameters(name, recurse=False), dtype)
