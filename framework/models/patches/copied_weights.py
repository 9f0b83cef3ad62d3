"""Lets stock modules read half-precision copies of their weights. `forward/weight_copies.py` says when those exist."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.core.runtime.device import compute_dtype
from framework.models.patches.replace import replace_forward_with_method, replaced_forward, replacing

# The copies are an attribute of their module, where the compiler can find them for each layer that shares a graph.
_COPIES = "half_precision_copies"


def read_from_copies(layer: nn.Module) -> bool:
    """Make a plain linear layer use its weight's copy, unless other code has replaced its forward pass. Say which."""
    if not has_stock_forward(layer):
        return False
    replace_forward_with_method(layer, _linear if isinstance(layer, nn.Linear) else _conv1d)
    return True


def has_stock_forward(layer: nn.Module) -> bool:
    """Return whether a plain linear layer computes what its class does, with or without a copy."""
    patched = replaced_forward(layer)
    return patched is None or getattr(patched, "__func__", None) in (_linear, _conv1d)


def holding_copies(module: nn.Module, names: Sequence[str], dtype: torch.dtype) -> AbstractContextManager[None]:
    """Copy the module's weights of these names to `dtype`, and return a context in which the module holds them."""
    copies = {}
    for name in names:
        weight = getattr(module, name)
        if type(weight) is nn.Parameter:  # Otherwise a hook computes it anew for each call.
            # A copy is a Parameter so that the compiler takes its shape as fixed. It is not registered as one.
            copies[name] = nn.Parameter(weight.detach().to(dtype), requires_grad=False)
    return replacing(module, _COPIES, copies)


def copy_of(module: nn.Module, name: str, dtype: torch.dtype) -> Tensor | None:
    """Return the copy in `dtype` of the module's weight `name`, which takes no gradient, or None if it has none."""
    copy = getattr(module, _COPIES, {}).get(name)
    return copy if copy is not None and copy.dtype == dtype else None


def cast_weight(module: nn.Module, name: str, dtype: torch.dtype) -> Tensor:
    """Return the module's weight `name` in `dtype`, as `to` does, but from its copy if it has one."""
    weight = getattr(module, name)
    copy = copy_of(module, name, dtype)
    return weight.to(dtype) if copy is None else _StandIn.apply(weight, copy)


class _StandIn(torch.autograd.Function):
    """Returns the copy, and hands its gradient to the fp32 weight, where it accumulates."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.float(), None


def _weight_for(module: nn.Linear, input: Tensor) -> Tensor:
    copy = copy_of(module, "weight", compute_dtype(input))
    return module.weight if copy is None else _StandIn.apply(module.weight, copy)


def _linear(module: nn.Linear, input: Tensor) -> Tensor:
    return F.linear(input, _weight_for(module, input), module.bias)


def _conv1d(module: nn.Linear, input: Tensor) -> Tensor:
    """GPT-2's `Conv1D` has the attributes of a linear layer, with the weight transposed."""
    output = torch.addmm(module.bias, input.reshape(-1, input.shape[-1]), _weight_for(module, input))
    return output.view(*input.shape[:-1], -1)
