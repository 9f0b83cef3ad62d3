"""Marks the weights that are to be quantized, and quantizes them as they move to the device.

Until then the model is a plain one, which can be mapped from its files, hashed, checked and given an adapter.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from framework.core import Model
from framework.models.layers import is_plain_linear
from framework.models.notes import Note
from framework.models.patches.quantized import QuantizedMatrix, quantize_experts, quantize_linear
from framework.models.quantization.formats import QuantizedTensor, quantize
from framework.models.quantization.targets import quantizable_experts, quantizable_linears


@dataclass(frozen=True)
class _Mark:
    """How one parameter is quantized.

    Attributes:
        kind: `nf4`, `fp4` or `int8`.
        dtype: The dtype of the computation.
        is_transposed: Whether the parameter has the shape (inputs, outputs), as in GPT-2.
        stored: What the checkpoint holds for it in this format, if any.
    """

    kind: str
    dtype: torch.dtype
    is_transposed: bool
    stored: QuantizedTensor | None

    def quantized(self, parameter: Tensor, device: torch.device) -> QuantizedTensor:
        if self.stored is not None:
            return replace(self.stored, data=self.stored.data.to(device))
        return quantize(parameter.t() if self.is_transposed else parameter, self.kind, device)


_MARK: Note[_Mark] = Note("quantization")
# What a checkpoint held for a parameter, so that this need not be quantized a second time.
DEQUANTIZED_FROM: Note[QuantizedTensor] = Note("stored_quantized")


def mark_quantized(model: Model, kind: str | None, dtype: torch.dtype = torch.float32) -> list[str | None]:
    """Mark the frozen matrices of the layers for quantization, and return the format of each, or None if it has none.

    Args:
        model: A transformers or peft model.
        kind: `nf4` or `int8`. With None, only what the checkpoint held quantized is marked, in its own format.
        dtype: The dtype of the computation.
    """
    matrices = [(module.weight, not isinstance(module, nn.Linear)) for module in quantizable_linears(model)]
    matrices += [(stack, False) for stacks in quantizable_experts(model).values() for stack in stacks]
    for parameter, is_transposed in matrices:
        stored = DEQUANTIZED_FROM.get(parameter)
        if stored is not None and kind in (None, stored.kind):
            _MARK.set(parameter, _Mark(stored.kind, dtype, is_transposed, stored))
        elif kind is not None:
            _MARK.set(parameter, _Mark(kind, dtype, is_transposed, None))
    marks = [_MARK.get(parameter) for parameter, _ in matrices]
    return [mark.kind if mark else None for mark in marks]


def quantize_marked(root: nn.Module, device: torch.device) -> None:
    """Quantize the marked parameters under `root` onto `device`, one at a time, and convert their modules."""
    if not any(map(is_marked, root.parameters())):
        return
    # Modules come before their children, so the outermost of nested adapters is the last one here.
    adapters: list[Any] = [module for module in root.modules() if hasattr(module, "parameter_name")]
    outermost = {adapter.get_base_layer(): adapter for adapter in reversed(adapters)}
    for module in list(root.modules()):
        matrices = {}
        for name, parameter in module.named_parameters(recurse=False):
            if mark := _MARK.get(parameter):
                matrices[name] = QuantizedMatrix(mark.quantized(parameter, device), mark.dtype)
        if matrices and is_plain_linear(module):
            quantize_linear(module, matrices["weight"])
        elif matrices:
            quantize_experts(outermost.get(module, module), matrices)


def is_marked(parameter: Tensor) -> bool:
    """Return whether `parameter` is to be quantized."""
    return _MARK.get(parameter) is not None


def unmark(model: Model) -> None:
    """Take back `mark_quantized`, so that the model keeps the weights of its files."""
    for parameter in model.parameters():
        _MARK.set(parameter, None)


def copy_sharing_weights(module: Model) -> Model:
    """Return a copy of `module` whose parameters keep their marks, and share their memory until they are replaced."""
    shared = {}
    for parameter in module.parameters():
        twin = shared[id(parameter)] = nn.Parameter(parameter.detach(), parameter.requires_grad)
        _MARK.set(twin, _MARK.get(parameter))
    return copy.deepcopy(module, memo=shared)


def round_as_marked(parameter: Tensor) -> None:
    """If `parameter` is marked, unmark it and give it the values of its quantized form, in fp32 on the host."""
    if mark := _MARK.get(parameter):
        _MARK.set(parameter, None)
        values = mark.quantized(parameter, torch.device("cpu")).dequantized(torch.float32)
        parameter.data = values.t().contiguous() if mark.is_transposed else values
