"""Stands in for NCCL and HCCL: a collective on the device's tensors runs over gloo, on the same bytes."""

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_map

from tests.simulator import counters
from tests.simulator.cards import Card
from tests.simulator.host_views import on_host
from tests.simulator.operations import dispatch_key

_COLLECTIVES = (
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_",
    "allgather_into_tensor_coalesced_",
    "allreduce_",
    "allreduce_coalesced_",
    "alltoall_",
    "alltoall_base_",
    "barrier",
    "broadcast_",
    "gather_",
    "reduce_",
    "reduce_scatter_",
    "reduce_scatter_tensor_coalesced_",
    "scatter_",
)
# These are not waited for at once, since a rank may post a send and a receive before its peer posts either.
_POINT_TO_POINT = ("recv_", "send")

_library = torch.library.Library("c10d", "IMPL")


def install(card: Card) -> None:
    """Register the collectives, and have every process group that asks for the card's back end use gloo."""
    for name in (*_COLLECTIVES, *_POINT_TO_POINT):
        _library.impl(name, _over_gloo(name), dispatch_key(card), allow_override=True)
    real_backend = "nccl" if card.kind == "cuda" else "hccl"
    make_group = distributed_c10d._new_process_group_helper

    def make_gloo_group(size, rank, global_ranks, backend, *arguments, **options):
        if real_backend in backend:
            backend = dist.Backend(f"cpu:gloo,{card.kind}:gloo")
        return make_group(size, rank, global_ranks, backend, *arguments, **options)

    distributed_c10d._new_process_group_helper = make_gloo_group


def _over_gloo(name):
    operation = getattr(torch.ops.c10d, name).default

    def call(*arguments, **options):
        counters.add_launch(f"collective {name}")
        result = operation(*tree_map(on_host, arguments), **options)
        work = result[-1] if isinstance(result, tuple) else result
        if name not in _POINT_TO_POINT:
            dist.Work.unbox(work).wait()
        if isinstance(result, tuple):
            return arguments[0], work
        return work

    return call
