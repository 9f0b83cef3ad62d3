"""Marks the weights that are to be quantized, and quantizes them as they move to the device.

Until then the model is a plain one, which can be mapped from its files, hashed, checked and given an adapter.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from framework.models.layers import is_plain_linear
from framework.models.quantization.targets import quantizable_experts, quantizable_linears

_MARK, _STORED = "quantization", "stored_quantized"


@dataclass(frozen=True)
class _Mark:
    """How one parameter is quantized.

    Attributes:
        kind: `nf4`, `fp4` or `int8`.
        dtype: The dtype of the computation.
        is_transposed: Whether the parameter has the shape (inputs, outputs), as in GPT-2.
        stored: The `Packed` that the checkpoint holds for it in this format, if any.
    """

    kind: str
    dtype: torch.dtype
    is_transposed: bool
    stored: Any

    def packed(self, parameter: Tensor, device: torch.device) -> Any:
        from framework.models.quantization.formats import quantize

        if self.stored is not None:
            return replace(self.stored, data=self.stored.data.to(device))
        return quantize(parameter.t() if self.is_transposed else parameter, self.kind, device)


def remember_stored(parameter: Tensor, packed: Any) -> None:
    """Note the `Packed` from which `parameter` was dequantized, so that it need not be quantized a second time."""
    vars(parameter)[_STORED] = packed


def mark_quantized(model: Any, kind: str | None, dtype: torch.dtype = torch.float32) -> list[str | None]:
    """Mark the frozen matrices of the layers for quantization, and return the format of each, or None if it has none.

    Args:
        model: A transformers or peft model.
        kind: `nf4` or `int8`. With None, only what the checkpoint held quantized is marked, in its own format.
        dtype: The dtype of the computation.
    """
    matrices = [(module.weight, not isinstance(module, nn.Linear)) for module in quantizable_linears(model)]
    matrices += [(stack, False) for stacks in quantizable_experts(model).values() for stack in stacks]
    for parameter, is_transposed in matrices:
        stored = vars(parameter).get(_STORED)
        if stored is not None and kind in (None, stored.kind):
            vars(parameter)[_MARK] = _Mark(stored.kind, dtype, is_transposed, stored)
        elif kind is not None:
            vars(parameter)[_MARK] = _Mark(kind, dtype, is_transposed, None)
    return [getattr(vars(parameter).get(_MARK), "kind", None) for parameter, _ in matrices]


def quantize_marked(root: nn.Module, device: torch.device) -> None:
    """Quantize the marked parameters under `root` onto `device`, one at a time, and convert their modules."""
    if not any(map(is_marked, root.parameters())):
        return
    from framework.models.quantization.modules import quantize_experts, quantize_linear

    # Modules come before their children, so the outermost of nested adapters is the last one here.
    adapters: list[Any] = [module for module in root.modules() if hasattr(module, "parameter_name")]
    outermost = {adapter.get_base_layer(): adapter for adapter in reversed(adapters)}
    for module in list(root.modules()):
        packed = {}
        for name, parameter in module.named_parameters(recurse=False):
            if mark := vars(parameter).get(_MARK):
                packed[name], dtype = mark.packed(parameter, device), mark.dtype
        if packed and is_plain_linear(module):
            quantize_linear(module, packed["weight"], dtype)
        elif packed:
            quantize_experts(outermost.get(module, module), packed, dtype)


def is_marked(parameter: Tensor) -> bool:
    """Return whether `parameter` is to be quantized."""
    return _MARK in vars(parameter)


def copy_sharing_weights(module: Any) -> Any:
    """Return a copy of `module` whose parameters keep their marks, and share their memory until they are replaced."""
    shared = {}
    for parameter in module.parameters():
        twin = shared[id(parameter)] = nn.Parameter(parameter.detach(), parameter.requires_grad)
        if is_marked(parameter):
            vars(twin)[_MARK] = vars(parameter)[_MARK]
    return copy.deepcopy(module, memo=shared)


def round_as_marked(parameter: Tensor) -> None:
    """If `parameter` is marked, unmark it and give it the values of its quantized form, in fp32 on the host."""
    if mark := vars(parameter).pop(_MARK, None):
        values = mark.packed(parameter, torch.device("cpu")).dequantized(torch.float32)
        parameter.data = values.t().contiguous() if mark.is_transposed else values
