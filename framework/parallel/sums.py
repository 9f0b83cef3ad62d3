"""Adds up gradients and losses, over the passes of a step and over ranks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from framework.core.private.torch_names import foreach_add_
from framework.core.runtime import distributed
from framework.losses import LossOutput

# Gradients are all-reduced together, in buckets of up to this size.
_BUCKET_BYTES = 2**27


@contextmanager
def adding_gradients_together(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Set the present gradients of `parameters` aside, and add the block's to them, in place, when it ends.

    That takes a few kernel launches in all, where autograd takes one for each parameter. Both sets of gradients exist
    for a moment, so this is for small parameters only.
    """
    earlier = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    for parameter in earlier:
        parameter.grad = None
    try:
        yield
    finally:
        fresh = {parameter: parameter.grad for parameter in earlier if parameter.grad is not None}
        for parameter, total in earlier.items():
            parameter.grad = total
    if fresh:
        foreach_add_([earlier[parameter] for parameter in fresh], list(fresh.values()))


def sum_shares(shares: Sequence[LossOutput], group: dist.ProcessGroup | None) -> dict[str, float]:
    """Return the loss and each metric by name, summed over the `shares` of all ranks in `group`."""
    sums: dict[str, Tensor] = {}
    for share in shares:
        for name, value in {"loss": share.loss, **share.metrics}.items():
            sums[name] = value + sums.get(name, 0)
    local_sums = dict(zip(sums, torch.stack(list(sums.values())).tolist(), strict=True))
    all_sums = distributed.gather(local_sums, group)
    names = max(all_sums, key=len)  # A replica without rows has no metrics.
    return {name: sum(rank_sums.get(name, 0.0) for rank_sums in all_sums) for name in names}


@torch.no_grad()
def sum_gradients(parameters: Sequence[Tensor], group: dist.ProcessGroup | None, factor: float = 1.0) -> None:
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
            free_bytes = _BUCKET_BYTES
        buckets[-1].append(gradient)
        free_bytes -= gradient.nbytes
    return buckets
