"""Keeps autocast's copies of the weights from piling up between forward and backward.

Those copies would put a full model on each rank of a sharded run, so the backward pass casts each weight again.
"""

from functools import partial

import torch
from torch import Tensor


def recasting() -> torch.autograd.graph.saved_tensors_hooks:
    """Return a context in which autograd saves a reference to a parameter instead of its cast copy."""
    return torch.autograd.graph.saved_tensors_hooks(
        _pack, lambda saved: saved if isinstance(saved, Tensor) else saved()
    )


def _pack(tensor: Tensor) -> Tensor | partial[Tensor]:
    """Recognise `parameter.to(dtype)` and its transpose by their autograd nodes. Any other tensor is saved as it is."""
    node = tensor.grad_fn
    if node is not None and node.name() in ("TBackward0", "TransposeBackward0"):
        node = node.next_functions[0][0]
    if node is not None and node.name() == "ToCopyBackward0":
        source = getattr(node.next_functions[0][0], "variable", None)
        if isinstance(source, torch.nn.Parameter):
            return partial(_cast_again, source, tensor.dtype, tensor.shape, tensor.stride())
    return tensor.detach()


def _cast_again(parameter: Tensor, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
    return parameter.detach().to(dtype).as_strided(shape, strides)
