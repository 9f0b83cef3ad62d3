"""Copies of a model's matrices that are faster to decode with: LoRA is merged, and on a CPU they are repacked.

A decoding pass has few rows, so its time goes into calling kernels and reading weights. A merged layer is one product
instead of three, and oneDNN reads a matrix in its own layout up to twice as fast.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.core import Model
from framework.core.private import torch_names
from framework.core.runtime.device import Runtime, is_mkl_slow
from framework.core.runtime.host_memory import ALLOCATOR
from framework.models.layers import decoder_layers, is_plain_linear
from framework.models.lora import has_adapter
from framework.models.patches.copied_weights import has_stock_forward
from framework.models.patches.replace import replaced_forward, replacing
from framework.ops.rounding import round_sum

# The copies may take this share of the free memory.
_SHARE_OF_MEMORY = 0.25
# A training pass's activations take about this much, and are gone while a model samples.
_MOST_BYTES_ON_CPU = 2**30
# oneDNN chooses its layout for this many rows, and takes any other number too.
_USUAL_ROWS = 16


class DecodingWeights:
    """The layers of an unsharded model that decode faster from a copy. The model's own weights never change.

    Args:
        model: A transformers or peft model.
        runtime: The device and the precision.
        free: The bytes that are free, if known.
        is_trained: Whether training passes set the peak of memory, so that a copy of all matrices does not.

    Attributes:
        size: The bytes that the copies take. It is 0 if they would not fit.
        repacks: Whether plain layers are copied too.
    """

    def __init__(self, model: Model, runtime: Runtime, free: int | None, is_trained: bool) -> None:
        self.dtype = runtime.dtype
        self.repacks = is_trained and _can_repack(runtime)
        self._layers = list(_copied_layers(model, self.repacks, has_adapter(model)))
        self.size = sum(layer.weight.numel() for layer in self._layers) * self.dtype.itemsize
        is_too_large = runtime.device.type == "cpu" and self.size > _MOST_BYTES_ON_CPU
        if is_too_large or (free is not None and self.size > _SHARE_OF_MEMORY * free):
            self.repacks = False
            self._layers = []
            self.size = 0

    @contextmanager
    def made(self) -> Iterator[None]:
        """Inside the block, the layers compute with their copies, and give no gradient to any weight."""
        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(replacing(layer, "forward", self._forward(layer)))
            yield

    @torch.no_grad()
    def _forward(self, layer: Any) -> Callable[[Tensor], Tensor]:
        base = getattr(layer, "base_layer", layer)
        weight = (base.weight if isinstance(base, nn.Linear) else base.weight.T).detach().to(self.dtype)
        bias = None if base.bias is None else base.bias.detach().to(self.dtype)
        if base is not layer:
            weight = _merged(weight, layer)
        if self.repacks:
            return partial(_repacked_linear, torch_names.onednn_repack(weight.contiguous(), _USUAL_ROWS), bias)
        return partial(_linear, weight, bias)


def store_by_columns(model: Model, runtime: Runtime) -> None:
    """Where oneDNN multiplies, transpose the layers' matrices in memory, which gains most of what repacking does.

    That takes no memory, and changes no shape or value. It is for a model that only generates.
    """
    if runtime.device.type == "cpu" and runtime.precision == "fp32" and is_mkl_slow():
        for layer in decoder_layers(model):
            for module in layer.modules():
                if type(module) is nn.Linear and _is_plain_matrix(module.weight):
                    # A matrix's `contiguous` would transpose it on one thread, and that of a batch does not.
                    module.weight.data = module.weight.data.T[None].contiguous()[0].T
            ALLOCATOR.release()  # The loading threads' heaps held the originals, and this thread cannot reuse those.


def _merged(weight: Tensor, layer: Any) -> Tensor:
    (adapter,) = layer.active_adapters
    up = layer.lora_B[adapter].weight.float()
    down = layer.lora_A[adapter].weight.float()
    with torch.autocast(weight.device.type, enabled=False):
        total = torch.addmm(weight.float(), up, down, alpha=layer.scaling[adapter])
    # Rounding to nearest would take a small update back to nothing.
    return total if weight.dtype == torch.float32 else round_sum(total, weight.dtype)


def _linear(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    return F.linear(input.to(weight.dtype), weight, bias)


def _repacked_linear(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    return torch_names.onednn_linear(input.to(weight.dtype), weight, bias, "none", [], "")


def _can_repack(runtime: Runtime) -> bool:
    has_kernels = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_kernels and runtime.device.type == "cpu" and runtime.precision != "fp16"


def _copied_layers(module: nn.Module, repacks: bool, merges: bool) -> Iterator[Any]:
    """Yield the layers to copy. Nothing inside an adapter is copied by itself."""
    if hasattr(module, "base_layer"):
        if merges and _is_mergeable(module):
            yield module
    elif is_plain_linear(module):
        if repacks and has_stock_forward(module) and _is_plain_matrix(module.weight):
            yield module
    else:
        for child in module.children():
            yield from _copied_layers(child, repacks, merges)


def _is_mergeable(layer: Any) -> bool:
    """Return whether this is a single plain LoRA in use on a plain matrix, with no dropout at work."""
    from framework.models.patches.lora_products import FusedLinear, Linear, is_fusable

    if type(layer) not in (Linear, FusedLinear) or replaced_forward(layer) is not None or not is_fusable(layer):
        return False
    is_in_use = not (layer.disable_adapters or layer.merged or layer.training)
    is_single = len(layer.lora_A) == 1 and list(layer.lora_A) == layer.active_adapters
    is_plain = is_plain_linear(layer.base_layer) and _is_plain_matrix(layer.base_layer.weight)
    return is_in_use and is_single and is_plain and not layer.lora_variant


def _is_plain_matrix(weight: object) -> bool:
    """Return whether it is neither quantized, nor computed by a hook, nor empty."""
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.numel() > 0
