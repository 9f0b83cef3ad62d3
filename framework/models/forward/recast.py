"""Keeps autocast's copies of the weights from piling up between forward and backward.

Those copies would put a whole model on each rank of a sharded run. So backward makes each one again.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class _Copy:
    parameter: Tensor
    dtype: torch.dtype
    transposed: bool


def recasting() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Any:
    node: Any = tensor.grad_fn
    if transposed := node is not None and node.name() == "TBackward0":
        node = node.next_functions[0][0]
    source = node.next_functions[0][0] if node is not None and node.name() == "ToCopyBackward0" else None
    parameter = getattr(source, "variable", None)
    return _Copy(parameter, tensor.dtype, transposed) if isinstance(parameter, torch.nn.Parameter) else tensor.detach()


def _unpack(saved: Any) -> Tensor:
    if not isinstance(saved, _Copy):
        return saved
    copy = saved.parameter.detach().to(saved.dtype)
    return copy.t() if saved.transposed else copy
