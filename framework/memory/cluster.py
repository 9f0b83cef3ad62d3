"""The processes and devices that a dry run plans for, in place of those of this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import cast

import torch

from framework.core.precision import Precision
from framework.core.runtime import distributed
from framework.core.runtime.device import Runtime, pick_runtime

_planned: ContextVar["Cluster | None"] = ContextVar("planned_cluster", default=None)


@dataclass(frozen=True)
class Cluster:
    """Where a run is going to be started.

    Attributes:
        processes: The number of processes on all machines together.
        per_machine: The number on each machine.
        device_memory: The free bytes of each process's accelerator, or None for devices like this machine's.
    """

    processes: int
    per_machine: int
    device_memory: int | None = None

    @contextmanager
    def planned(self) -> Iterator[None]:
        """Inside the block, a trainer is checked and planned as this cluster's rank 0. It cannot load its model."""
        token = _planned.set(self)
        try:
            with distributed.standing_in_for(self.processes, self.per_machine):
                yield
        finally:
            _planned.reset(token)


@dataclass(frozen=True)
class PlannedRuntime(Runtime):
    """An accelerator of which only the free `memory` is known, in bytes. Nothing can be computed on it."""

    memory: int = 0

    @property
    def device_name(self) -> str:
        return "a planned accelerator"

    def free_memory(self) -> int:
        return self.memory


def is_planning() -> bool:
    """Return whether the run that is being built is meant for another cluster."""
    return _planned.get() is not None


def runtime_of_run(device: str, precision: str) -> Runtime:
    """Return what `pick_runtime` does, or the planned cluster's accelerator, which is taken to have bf16."""
    cluster = _planned.get()
    if cluster is None or cluster.device_memory is None:
        return pick_runtime(device, precision)
    chosen = cast(Precision, "bf16" if precision == "auto" else precision)
    return PlannedRuntime(torch.device("cpu" if device == "cpu" else "cuda"), chosen, memory=cluster.device_memory)
