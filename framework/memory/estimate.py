"""Estimates the memory that a run's model takes on each rank, without loading its weights."""

import os
from functools import cache, partial

from framework.config import OptimizerSection
from framework.core import Model
from framework.core.runtime import distributed
from framework.core.runtime.device import Runtime
from framework.core.runtime.host_memory import free_host_memory
from framework.memory.activations import measure_activations
from framework.memory.cluster import PlannedRuntime
from framework.memory.plan import Footprint
from framework.memory.size import ModelSize
from framework.memory.towers import TowerMemory
from framework.models import ModelSource
from framework.models.patches.recurrent import has_fused_scans
from framework.ops import head, head_cuda
from framework.parallel.experts import why_not_divisible
from framework.parallel.strategy import StrategyTraits

# Pinned memory cannot be swapped out, so offloaded checkpoints leave the rest to the data and the page cache.
_HOST_SHARE = 0.8


def estimate_footprint(
    model: Model,
    source: ModelSource,
    runtime: Runtime,
    traits: StrategyTraits,
    optimizer: OptimizerSection,
    frozen_in_half: bool,
    uses_dropout: bool,
) -> Footprint:
    """Return the memory that training takes. All ranks call it together.

    Args:
        model: The model with its adapter. Its weights are not read.
        source: Where the model comes from.
        runtime: The device and the precision.
        traits: Those of the configured strategy.
        optimizer: The config's `train.optimizer`.
        frozen_in_half: Whether the frozen matrices will be stored in the precision of the computation.
        uses_dropout: Whether the model's dropout is on in training.
    """
    fused_scans = has_fused_scans(model, runtime.device)
    on_cpu = runtime.device.type == "cpu"
    measure = partial(measure_activations, model, runtime.dtype, frozen_in_half, fused_scans, uses_dropout)
    size = ModelSize.of(model, source.lora)
    return Footprint(
        size,
        itemsize=runtime.dtype.itemsize,
        frozen_itemsize=runtime.dtype.itemsize if frozen_in_half else 4,
        states=Footprint.states_of(optimizer),
        head_bytes=head.KEPT_BYTES if on_cpu else head.ACCELERATOR_KEPT_BYTES + head_cuda.RUN_BYTES,
        host_room=_host_room_for(runtime),
        may_tile=traits.supports_tiles,
        zero_stage=traits.zero_stage,
        replicas=distributed.world_size() // traits.layout.processes,
        layout=traits.layout,
        quantization=source.frozen_format,
        quantizes_experts=source.quantization is not None,
        may_quantize=traits.supports_quantization,
        tower_bytes=TowerMemory.of(source).per_trained_token,
        measure=cache(measure),
        is_fsdp=bool(traits.shard_sizes),
        expert_ranks=traits.expert_parallel_size,
        may_divide_experts=size.experts is not None and why_not_divisible(model, 1) is None,
    )


def _host_room_for(runtime: Runtime) -> float:
    """A planned cluster's hosts are taken to have as much memory to spare as its accelerators have."""
    is_planned = isinstance(runtime, PlannedRuntime) and runtime.device.type != "cpu"
    return runtime.free_memory() if is_planned else host_room(runtime.device.type)


def host_room(device_type: str) -> float:
    """Return the host memory that each rank's offloaded checkpoints may take. All ranks call it together."""
    if device_type == "cpu":
        return 0
    return min(distributed.gather(_HOST_SHARE * free_host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
