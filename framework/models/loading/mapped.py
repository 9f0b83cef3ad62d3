"""A model whose weights stay mapped from their files, in the files' dtype, until they are placed on the device."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from framework.core.files import read_json_file
from framework.models.layers import decoder_layers, layer_list
from framework.models.lora import base_model_of

_HALF = {"BF16": torch.bfloat16, "F16": torch.float16}


def stored_dtype(find: Callable[[str], Path | None]) -> torch.dtype:
    """The dtype in which loading converts nothing, or fp32 where there is no such one, since that rounds nothing."""
    index = find("model.safetensors.index.json")
    names = sorted(set(read_json_file(index)["weight_map"].values())) if index else ["model.safetensors"]
    kinds = set()
    for path in filter(None, map(find, names)):
        with safe_open(path, "pt") as file:
            kinds |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    floats = [kind for kind in kinds if kind.startswith(("F", "BF"))]
    return _HALF.get(floats[0], torch.float32) if len(floats) == 1 else torch.float32


def restore_constants(model: Any, build: Callable[[], nn.Module]) -> None:
    """Buffers that no file holds, such as Gemma's embedding scale, were rounded to the weights' dtype."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        exact = build()
    stored = model.state_dict().keys()
    for name, buffer in exact.named_buffers(remove_duplicate=False):
        if name not in stored:
            model.get_buffer(name).data = buffer


@contextmanager
def reporting_fp32(model: nn.Module) -> Iterator[None]:
    """peft would round a new adapter to the dtype of the layer that it adapts."""
    half = [(parameter, parameter.data) for parameter in model.parameters() if parameter.dtype in _HALF.values()]
    for parameter, data in half:
        parameter.data = torch.zeros(()).expand(data.shape)
    try:
        yield
    finally:
        for parameter, data in half:
            parameter.data = data


def store_frozen_in_half_precision(model: Any, dtype: torch.dtype) -> None:
    """Mark the frozen matrices of linear layers for storage in `dtype`, to which autocast would round them anyway.

    Autocast leaves embeddings alone, so they join them only if their file holds that dtype, and nothing is rounded.
    """
    head, embeddings = base_model_of(model).get_output_embeddings(), base_model_of(model).get_input_embeddings()
    if type(embeddings) is nn.Embedding and embeddings.weight.dtype == dtype and not embeddings.weight.requires_grad:
        vars(embeddings.weight)["storage_dtype"] = dtype
        embeddings.register_forward_hook(lambda module, arguments, output: output.float())
    for module in [*(module for layer in decoder_layers(model) for module in layer.modules()), head]:
        is_linear = type(module) is nn.Linear or type(module).__name__ == "Conv1D"
        if is_linear and not module.weight.requires_grad and module.weight is not embeddings.weight:
            vars(module.weight)["storage_dtype"] = dtype
        if hasattr(module, "cast_input_dtype_enabled"):  # peft would widen each input, for autocast to narrow again.
            module.cast_input_dtype_enabled = False


def storage_dtype(tensor: torch.Tensor) -> torch.dtype:
    return getattr(tensor, "storage_dtype", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def move_to_device(module: Any, device: torch.device) -> Any:
    """Put `module` on `device`, in fp32 except where another dtype is marked. Sharded tensors are left alone."""
    for tensor in (*module.parameters(), *module.buffers()):
        if not hasattr(tensor, "to_local"):
            tensor.data = tensor.data.to(storage_dtype(tensor))
    return module.to(device)


def copy_first_layers(model: Any) -> Any:
    """A copy with only as many layers as it takes to have one of each kind, for the start-up checks."""
    if (layers := layer_list(model)) is None:
        return copy.deepcopy(model)
    types = getattr(base_model_of(model).config.get_text_config(), "layer_types", None) or [None] * len(layers)
    kinds = [(kind, *dict(layer.named_parameters())) for kind, layer in zip(types, layers, strict=False)]
    kept = nn.ModuleList(layers[: max(map(kinds.index, kinds)) + 1])
    memo: dict[int, Any] = {}
    memo[id(layers)] = copy.deepcopy(kept, memo)
    return copy.deepcopy(model, memo)
