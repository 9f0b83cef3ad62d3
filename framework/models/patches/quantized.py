"""Linear layers and fused experts whose matrices stay quantized, and are unpacked only while they are multiplied.

A module is converted in place, to a subclass of its own class, so that its hooks, its adapter and its name remain.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from framework.core.private.torch_names import own_buffers
from framework.models.notes import STORAGE_DTYPE
from framework.models.patches.replace import replace_class
from framework.models.quantization.formats import QuantizedTensor, dequantize


class QuantizedMatrix(nn.Module):
    """Holds a `QuantizedTensor` as a frozen parameter, which strategies move and shard like any other.

    Its bytes are viewed as the `dtype` of the computation. FSDP in torch 2.11 takes only floating-point parameters,
    and casts those of another dtype.
    """

    def __init__(self, packed: QuantizedTensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.layout = packed.kind, packed.block, packed.shape
        self.packed = nn.Parameter(packed.data.view(dtype), requires_grad=False)
        STORAGE_DTYPE.set(self.packed, dtype)

    def dequantized(self) -> Tensor:
        """Return the matrix in the dtype of the present computation."""
        return dequantize(self.packed, *self.layout, _autocast_or_fp32(self.packed), None)


def _autocast_or_fp32(tensor: Tensor) -> torch.dtype:
    # Unlike `compute_dtype`, this ignores the dtype of the tensor, which may only be a view of packed bytes.
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32


class _Product(torch.autograd.Function):
    """A linear layer that keeps only the packed matrix for backward, and unpacks it again there.

    Its `bias` is one row, or else has a row for each of the inputs.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, bias: Tensor | None, data: Tensor, layout: tuple[str, int, tuple[int, ...]]
    ) -> Tensor:
        ctx.layout = layout
        ctx.has_bias_per_row = bias is not None and bias.ndim > 1
        ctx.save_for_backward(data)
        return F.linear(inputs, dequantize(data, *layout, inputs.dtype, inputs), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (data,) = ctx.saved_tensors
        of_inputs = of_bias = None
        if ctx.needs_input_grad[0]:
            of_inputs = gradient @ dequantize(data, *ctx.layout, gradient.dtype, gradient)
        if ctx.needs_input_grad[1]:
            of_bias = gradient if ctx.has_bias_per_row else gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return of_inputs, of_bias, None, None


class _QuantizedLinear(nn.Module):
    quantized: QuantizedMatrix
    bias: Tensor | None

    def forward(self, inputs: Tensor) -> Tensor:
        dtype = _autocast_or_fp32(inputs)
        return self.add_product_to(None if self.bias is None else self.bias.to(dtype), inputs.to(dtype))

    def add_product_to(self, total: Tensor | None, inputs: Tensor) -> Tensor:
        """Return `total` plus the product of `inputs` and the matrix, which is rounded only once."""
        return _Product.apply(inputs, total, self.quantized.packed, self.quantized.layout)

    @property
    def weight(self) -> Tensor:
        """A dequantized copy, for code that reads the matrix, as DoRA does."""
        matrix = self.quantized.dequantized()
        return matrix if isinstance(self, nn.Linear) else matrix.t()  # GPT-2's `Conv1D` stores it transposed.


class _QuantizedExperts(nn.Module):
    """Answers for each stack of matrices with a dequantized copy.

    Attributes:
        quantized_stacks: The names of the stacks. Each is held by a child whose name begins with `quantized_`.
        is_unpacked: Whether the stacks are buffers for the length of a call. peft takes one away while it puts its
            adapter on.
    """

    quantized_stacks: tuple[str, ...] = ()
    is_unpacked = False

    def __getattr__(self, name: str) -> Any:
        if name in self.quantized_stacks and not self.is_unpacked:
            return getattr(self, f"quantized_{name}").dequantized()
        return super().__getattr__(name)


class _Recomputed(nn.Module):
    """Runs quantized experts, or the outermost adapter around them, again in backward.

    The experts' own code would otherwise keep their dequantized matrices until then, in every layer.
    """

    def forward(self, *arguments: object, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._run(*arguments, **options)
        return checkpoint(self._run, *arguments, use_reentrant=False, **options)

    def _run(self, *arguments: object, **options: object) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*arguments, **options)
        experts = _innermost(self)
        # As buffers they are unpacked once however often they are read, and peft can add an adapter to them.
        own_buffers(experts).update({name: getattr(experts, name) for name in experts.quantized_stacks})
        experts.is_unpacked = True
        try:
            return super().forward(*arguments, **options)
        finally:
            experts.is_unpacked = False
            for name in experts.quantized_stacks:
                own_buffers(experts).pop(name, None)


def _innermost(module: Any) -> Any:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


@functools.cache
def _subclass(mixin: type, original: type) -> type[nn.Module]:
    return type(original.__name__, (mixin, original), {})


def _mix_in(module: nn.Module, mixin: type) -> None:
    original: type = type(module)
    replace_class(module, _subclass(mixin, original))


def quantize_linear(module: nn.Module, matrix: QuantizedMatrix) -> None:
    """Replace the weight of a plain linear module with `matrix`, of shape (outputs, inputs)."""
    del module.weight
    module.quantized = matrix
    _mix_in(module, _QuantizedLinear)


def quantize_experts(outermost: nn.Module, stacks: Mapping[str, QuantizedMatrix]) -> None:
    """Replace the named stacks of fused experts. `outermost` is their module, or the outermost adapter around it."""
    experts = _innermost(outermost)
    for name, stack in stacks.items():
        delattr(experts, name)
        experts.add_module(f"quantized_{name}", stack)
    experts.quantized_stacks = tuple(stacks)
    _mix_in(experts, _QuantizedExperts)
    _mix_in(outermost, _Recomputed)
