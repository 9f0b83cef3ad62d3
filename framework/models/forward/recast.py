"""Keeps autocast's copies of the weights from piling up between forward and backward.

Those copies would put a full model on each rank of a sharded run, so the backward pass casts each weight again.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class _CastWeight:
    """What autograd saves in place of a cast weight: enough to cast it again."""

    parameter: Tensor
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]


def recasting() -> torch.autograd.graph.saved_tensors_hooks:
    """Return a context in which autograd saves a reference to a parameter instead of its cast copy."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Any:
    """Recognise `parameter.to(dtype)` and its transpose by their autograd nodes. Any other tensor is saved as it is."""
    node: Any = tensor.grad_fn
    if node is not None and node.name() in ("TBackward0", "TransposeBackward0"):
        node = node.next_functions[0][0]
    if node is not None and node.name() == "ToCopyBackward0":
        source = getattr(node.next_functions[0][0], "variable", None)
        if isinstance(source, torch.nn.Parameter):
            return _CastWeight(source, tensor.dtype, tensor.shape, tensor.stride())
    return tensor.detach()


def _unpack(saved: Any) -> Tensor:
    if not isinstance(saved, _CastWeight):
        return saved
    return saved.parameter.detach().to(saved.dtype).as_strided(saved.shape, saved.strides)
