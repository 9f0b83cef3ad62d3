"""Writes the weights and the tokenizer of a model folder that plain transformers loads."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from framework.core.config.schema import Export
from framework.core.errors import UserError
from framework.core.runtime.device import DTYPES
from framework.models.forward.generation import all_stop_tokens
from framework.models.lora import has_adapter

_AS_TRAINED = Export()


def export_folders(model: Any, folder: Path) -> list[Path]:
    """Each holds a model or an adapter that loads by itself."""
    return [folder, folder / "adapter"] if has_adapter(model) else [folder]


def save_model(model: Any, tokenizer: Any, folder: Path, how: Export = _AS_TRAINED) -> None:
    """An adapter that is not merged stands at the top of `folder` too. `model` is not changed."""
    if not has_adapter(model) and all(parameter.dtype == DTYPES[how.dtype] for parameter in model.parameters()):
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return
    # A copy that shares the values. Each is replaced when its turn comes, so that none is held twice in fp32.
    model = copy.deepcopy(model, {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()})
    for target in export_folders(model, folder):
        if has_adapter(model) and not (how.merge_lora and target == folder):
            trained = {name: _rounded(p, how.dtype) for name, p in model.named_parameters() if p.requires_grad}
            model.save_pretrained(target, state_dict=model.state_dict() | trained, save_embedding_layers=False)
        tokenizer.save_pretrained(target)
    if has_adapter(model) and not how.merge_lora:
        return
    model = _merged(model, how.dtype) if has_adapter(model) else model
    _store(model.parameters(), how.dtype)
    model.save_pretrained(folder)


def export_model(
    model: Any, tokenizer: Any, stop_tokens: Sequence[int], folder: Path, how: Export = _AS_TRAINED
) -> None:
    """A language model, which stops generating at `stop_tokens` too."""
    save_model(model, tokenizer, folder, how)
    generation = copy.deepcopy(model.generation_config)
    stops = all_stop_tokens(generation, *stop_tokens)
    if stops != all_stop_tokens(generation):
        generation.eos_token_id = stops
        for target in export_folders(model, folder):
            generation.save_pretrained(target)


def _rounded(tensor: Tensor, dtype: str) -> Tensor:
    rounded = tensor.detach().to("cpu", DTYPES[dtype] if tensor.is_floating_point() else tensor.dtype)
    if dtype == "fp16" and rounded.isinf().any():
        raise UserError("a weight of this model is too large for fp16. Export it in bf16 or fp32.")
    return rounded


def _store(parameters: Iterable[Tensor], dtype: str) -> None:
    for parameter in parameters:
        parameter.data = _rounded(parameter, dtype)


def _merged(model: Any, dtype: str) -> Any:
    """Merged in fp32 in host memory, a layer at a time."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = head is not None and embeddings.weight is head.weight
    if is_tied and any(hasattr(layer, "base_layer") for layer in (embeddings, head)):
        # Merging one's adapter into a shared weight would change the other.
        getattr(head, "base_layer", head).weight = nn.Parameter(head.weight.detach())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer):
            layer.merge = partial(_merge, layer, layer.merge, dtype)
    return model.merge_and_unload()


def _merge(layer: Any, merge: Callable[..., None], dtype: str, *arguments: Any, **options: Any) -> None:
    for parameter in layer.parameters():
        parameter.data = parameter.data.to("cpu", DTYPES["fp32"], copy=True)
    merge(*arguments, **options)
    if layer.base_layer is layer.get_base_layer():  # Or an adapter inside this one is still to come.
        _store(layer.base_layer.parameters(recurse=False), dtype)
