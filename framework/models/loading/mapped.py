"""Handles models whose weights stay memory-mapped, in their files' dtype, until they are moved to the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from framework.core import Model
from framework.core.files import read_json_file
from framework.models.folder import FindFile, tensor_headers
from framework.models.layers import decoder_layers, is_plain_linear, uses_experts_interface
from framework.models.lora import base_model_of, fused_experts
from framework.models.notes import STORAGE_DTYPE
from framework.models.quantization.marks import quantize_marked

_HALF_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def stored_dtype(find: FindFile) -> torch.dtype:
    """Return the one floating-point dtype of the model's files. If they have several, return fp32, which is exact."""
    index = find("model.safetensors.index.json")
    names = sorted(set(read_json_file(index)["weight_map"].values())) if index else ["model.safetensors"]
    floats = {dtype for _, dtype, _ in tensor_headers(map(find, names)) if dtype.startswith(("F", "BF"))}
    return _HALF_DTYPES.get(floats.pop(), torch.float32) if len(floats) == 1 else torch.float32


def restore_constants(model: nn.Module, build: Callable[[], nn.Module]) -> None:
    """Restore the exact values of buffers that no file holds, such as Gemma's embedding scale.

    Loading in half precision has rounded them. `build` builds the same model in fp32, from its config alone.
    """
    from accelerate import init_empty_weights

    # Some modules draw numbers as they are built. A new adapter must not depend on whether this has run.
    with init_empty_weights(include_buffers=False), torch.random.fork_rng([]):
        exact = build()
    stored = model.state_dict().keys()
    for name, buffer in exact.named_buffers(remove_duplicate=False):
        if name not in stored:
            model.get_buffer(name).data = buffer


@contextmanager
def appearing_as_fp32(model: nn.Module) -> Iterator[None]:
    """Swap half-precision weights for fp32 placeholders, since peft rounds a new adapter to its layer's dtype."""
    half = [(parameter, parameter.data) for parameter in model.parameters() if parameter.dtype in _HALF_DTYPES.values()]
    for parameter, data in half:
        parameter.data = torch.zeros(()).expand(data.shape)
    try:
        yield
    finally:
        for parameter, data in half:
            parameter.data = data


def store_frozen_in_half_precision(model: Model, dtype: torch.dtype) -> None:
    """Mark the frozen matrices of linear layers and experts for storage in `dtype`, to which each pass rounds them.

    Autocast leaves embeddings alone, so they are marked only if they have that dtype already, and nothing is rounded.
    """
    base = base_model_of(model)
    embeddings = base.get_input_embeddings()
    if type(embeddings) is nn.Embedding and embeddings.weight.dtype == dtype and not embeddings.weight.requires_grad:
        set_storage_dtype(embeddings.weight, dtype)
        embeddings.register_forward_hook(lambda module, arguments, output: output.float())
    in_layers = [module for layer in decoder_layers(model) for module in layer.modules()]
    for module in [*in_layers, base.get_output_embeddings()]:
        if is_plain_linear(module) and not module.weight.requires_grad and module.weight is not embeddings.weight:
            set_storage_dtype(module.get_parameter("weight"), dtype)
        if hasattr(module, "cast_input_dtype_enabled"):  # peft would widen each input, for autocast to narrow again.
            module.cast_input_dtype_enabled = False
    for layer in decoder_layers(model):
        for name in fused_experts(layer):
            owner = name.rpartition(".")[0]
            weight = layer.get_parameter(name)
            # Outside the interface, peft adds an adapter to the stored weight, so that must not be rounded first.
            gets_adapter_added = owner.endswith("base_layer") and not uses_experts_interface(layer.get_submodule(owner))
            if weight.is_floating_point() and not (weight.requires_grad or gets_adapter_added):
                set_storage_dtype(weight, dtype)


def storage_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Return the dtype that `tensor` is to have on the device: the one it is marked with, or else fp32 for floats."""
    return STORAGE_DTYPE.get(tensor) or (torch.float32 if tensor.is_floating_point() else tensor.dtype)


def set_storage_dtype(parameter: torch.Tensor, dtype: torch.dtype) -> None:
    """Mark `parameter` to be kept in `dtype`, and not in fp32, when it moves to the device."""
    STORAGE_DTYPE.set(parameter, dtype)


def move_to_device(module: Model, device: torch.device) -> Model:
    """Put `module` on `device`, in fp32 except where another dtype is marked. Sharded tensors are left alone."""
    quantize_marked(module, device)
    for tensor in (*module.parameters(), *module.buffers()):
        if not hasattr(tensor, "to_local"):
            tensor.data = tensor.data.to(storage_dtype(tensor))
    return copy_out_of_files(module.to(device))


def copy_out_of_files(module: Model) -> Model:
    """Give each tensor that still lies in a file's mapping memory of its own, since writing to the file changes it."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_cpu and not hasattr(tensor, "to_local") and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()
    return module
