"""Collective operations on activations. `exchange` pairs one with another for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Collective = Callable[[Tensor, int, dist.ProcessGroup], Tensor]
"""Takes a tensor, a dimension and a process group, and returns this rank's result."""


def local_chunk(tensor: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    """Return a copy of this rank's chunk of a tensor that every rank holds. Nothing is sent."""
    return tensor.chunk(group.size(), dim)[group.rank()].clone(memory_format=torch.contiguous_format)


def all_gather(tensor: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    """Return the tensors of all ranks, concatenated along `dim`."""
    chunks = [tensor.new_empty(tensor.shape) for _ in range(group.size())]
    dist.all_gather(chunks, tensor.contiguous(), group)
    return torch.cat(chunks, dim)


def reduce_scatter(tensor: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    """Sum the tensors of all ranks, and return this rank's chunk along `dim`."""
    chunks = [chunk.contiguous() for chunk in tensor.chunk(group.size(), dim)]
    result = torch.empty_like(chunks[0])
    dist.reduce_scatter(result, chunks, group=group)
    return result


def all_to_all(tensor: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    """For a tensor of shape (tokens, heads, ...), split `dim` (0 or 1) across the ranks and gather the other one."""
    sent = torch.stack(tensor.chunk(group.size(), dim))
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return torch.cat(received.unbind(), 1 - dim)


def undo_all_to_all(tensor: Tensor, dim: int, group: dist.ProcessGroup) -> Tensor:
    """Gather `dim` (0 or 1) again, and split the other one."""
    return all_to_all(tensor, 1 - dim, group)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tensor: Tensor,
        on_forward: Callable[[Tensor], Tensor],
        on_backward: Callable[[Tensor], Tensor],
    ) -> Tensor:
        ctx.on_backward = on_backward
        return on_forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.on_backward(gradient), None, None


def exchange(tensor: Tensor, forward: Collective, backward: Collective, dim: int, group: dist.ProcessGroup) -> Tensor:
    """Apply `forward` to the tensor, and `backward` to its gradient. Both are given `dim` and `group`."""
    return _Exchange.apply(
        tensor, lambda values: forward(values, dim, group), lambda gradient: backward(gradient, dim, group)
    )
