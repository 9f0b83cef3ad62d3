"""Collective operations on tensors, and a way to pair each with another one for the backward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Collective = Callable[[Tensor, int, Any], Tensor]
"""Takes a tensor, a dimension and a process group, and returns this rank's result."""

BUCKET_BYTES = 2**27
"""Gradients are all-reduced together, in buckets of up to this size."""


def local_chunk(tensor: Tensor, dim: int, group: Any) -> Tensor:
    """Return a copy of this rank's chunk of a tensor that every rank holds. Nothing is sent."""
    return tensor.chunk(group.size(), dim)[group.rank()].clone(memory_format=torch.contiguous_format)


def all_gather(tensor: Tensor, dim: int, group: Any) -> Tensor:
    """Return the tensors of all ranks, concatenated along `dim`."""
    chunks = [tensor.new_empty(tensor.shape) for _ in range(group.size())]
    dist.all_gather(chunks, tensor.contiguous(), group)
    return torch.cat(chunks, dim)


def reduce_scatter(tensor: Tensor, dim: int, group: Any) -> Tensor:
    """Sum the tensors of all ranks, and return this rank's chunk along `dim`."""
    chunks = [chunk.contiguous() for chunk in tensor.chunk(group.size(), dim)]
    result = torch.empty_like(chunks[0])
    dist.reduce_scatter(result, chunks, group=group)
    return result


def all_to_all(tensor: Tensor, dim: int, group: Any) -> Tensor:
    """For a tensor of shape (tokens, heads, ...), split `dim` (0 or 1) across the ranks and gather the other one."""
    sent = torch.stack(tensor.chunk(group.size(), dim))
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return torch.cat(received.unbind(), 1 - dim)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, on_forward: Callable[[Tensor], Tensor], on_backward: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.on_backward = on_backward
        return on_forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.on_backward(gradient), None, None


def exchange(
    tensor: Tensor, forward: Collective, backward: Collective, dim: int, group: Any, backward_dim: int | None = None
) -> Tensor:
    """Apply `forward` to the tensor along `dim`, and `backward` to its gradient along `backward_dim` or else `dim`."""
    if backward_dim is None:
        backward_dim = dim
    return _Exchange.apply(tensor, partial(_run, forward, dim, group), partial(_run, backward, backward_dim, group))


def _run(collective: Collective, dim: int, group: Any, tensor: Tensor) -> Tensor:
    return collective(tensor, dim, group)


@torch.no_grad()
def sum_gradients(parameters: Sequence[Tensor], group: Any, factor: float = 1.0) -> None:
    """Replace each gradient with its sum over the ranks of `group`, times `factor`.

    A parameter that no rank has a gradient for keeps none, as in one process.
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not trained or dist.get_world_size(group) == 1:
        return
    use_counts = torch.tensor([float(parameter.grad is not None) for parameter in trained], device=trained[0].device)
    dist.all_reduce(use_counts, group=group)
    gradients = []
    for parameter, use_count in zip(trained, use_counts.tolist(), strict=True):
        if use_count:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
    for bucket in _buckets(gradients):
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat, group=group)
        for gradient, total in zip(bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True):
            torch.mul(total.view_as(gradient), factor, out=gradient)


def _buckets(gradients: Sequence[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    free_bytes = 0
    for gradient in gradients:
        if gradient.nbytes > free_bytes:
            buckets.append([])
            free_bytes = BUCKET_BYTES
        buckets[-1].append(gradient)
        free_bytes -= gradient.nbytes
    return buckets
