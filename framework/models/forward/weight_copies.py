"""Casts the trained matrices to half precision once for many passes, where autocast would cast them in each pass.

A copy exists only inside `WeightCopies.made`, in which no weight changes, so none can be out of date. It is read only
where autocast would have made the same one, so results do not change.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.core.runtime.device import compute_dtype
from framework.models.layers import decoder_layers, is_plain_linear, uses_experts_interface
from framework.models.lora import base_model_of

_COPIES = "half_precision_copies"


class WeightCopies:
    """The half-precision copies of a model's linear layers, fused experts and output layer.

    Args:
        model: An unsharded transformers model.
        dtype: The dtype in which it computes.
    """

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.dtype, self._exist = dtype, False
        in_layers = [module for layer in decoder_layers(model) for module in layer.modules()]
        self._matrices: dict[nn.Module, list[str]] = {}
        for module in dict.fromkeys([*in_layers, base_model_of(model).get_output_embeddings()]):
            patched = vars(module).get("forward") if module is not None else None
            if is_plain_linear(module) and (
                patched is None or getattr(patched, "__func__", None) in (_linear, _conv1d)
            ):
                # With any callable but a method, the compiler would give each layer a graph of its own.
                module.forward = MethodType(_linear if isinstance(module, nn.Linear) else _conv1d, module)
                self._matrices[module] = ["weight"]
            elif uses_experts_interface(module):
                self._matrices[module] = [name for name, p in module.named_parameters(recurse=False) if p.ndim == 3]

    @contextmanager
    def made(self) -> Iterator[None]:
        """Make the copies, unless an outer block has, and free them afterwards."""
        if self._exist:
            yield
            return
        self._exist = True
        try:
            for module, names in self._matrices.items():
                weights = {name: getattr(module, name) for name in names}
                # A copy is a Parameter so that the compiler takes its shape as fixed. It is not registered as one.
                vars(module)[_COPIES] = {
                    name: nn.Parameter(weight.detach().to(self.dtype), requires_grad=False)
                    for name, weight in weights.items()
                    if type(weight) is nn.Parameter  # Otherwise a hook computes it anew for each call.
                }
            yield
        finally:
            self._exist = False
            for module in self._matrices:
                vars(module).pop(_COPIES, None)


def copy_of(module: nn.Module, name: str, dtype: torch.dtype) -> Tensor | None:
    """Return the copy in `dtype` of the module's weight `name`, which takes no gradient, or None if it has none."""
    copy = getattr(module, _COPIES, {}).get(name)
    return copy if copy is not None and copy.dtype == dtype else None


def cast_weight(module: nn.Module, name: str, dtype: torch.dtype) -> Tensor:
    """Return the module's weight `name` in `dtype`, as `to` does, but from its copy if it has one."""
    weight, copy = getattr(module, name), copy_of(module, name, dtype)
    return weight.to(dtype) if copy is None else _StandIn.apply(weight, copy)


class _StandIn(torch.autograd.Function):
    """Returns the copy, and hands its gradient to the fp32 weight, where it accumulates."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.float(), None


def _weight_for(module: Any, input: Tensor) -> Tensor:
    copy = copy_of(module, "weight", compute_dtype(input))
    return module.weight if copy is None else _StandIn.apply(module.weight, copy)


def _linear(module: Any, input: Tensor) -> Tensor:
    return F.linear(input, _weight_for(module, input), module.bias)


def _conv1d(module: Any, input: Tensor) -> Tensor:
    output = torch.addmm(module.bias, input.reshape(-1, input.shape[-1]), _weight_for(module, input))
    return output.view(*input.shape[:-1], -1)
