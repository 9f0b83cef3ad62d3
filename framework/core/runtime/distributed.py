"""Coordinates the processes of a run. Every function here also works in one process, without torch.distributed."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from framework.core.errors import TrainingError, UserError

T = TypeVar("T")
# The other ranks wait this long while one rank tokenizes or exports. A rank that fails ends the wait at once.
COLLECTIVE_TIMEOUT = timedelta(hours=24)
_BACKENDS = {"cuda": "cpu:gloo,cuda:nccl", "npu": "cpu:gloo,npu:hccl"}


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    """Return the number of processes. Before `join`, it comes from torchrun's environment."""
    return dist.get_world_size() if _is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    """Return this process's number among all of the run's. Before `join`, it comes from torchrun's environment."""
    return dist.get_rank() if _is_initialized() else int(os.environ.get("RANK", "0"))


def local_rank() -> int:
    """Return this process's number among those on its machine."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def is_main() -> bool:
    """Return whether this process is rank 0."""
    return rank() == 0


def accelerator() -> str:
    """Return `cuda` or `npu`, or `cpu` if this machine has neither."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found is not None and found.type in _BACKENDS else "cpu"


def join(even_alone: bool = False) -> None:
    """Connect to the other processes that torchrun started. A tensor's device then picks gloo, NCCL or HCCL.

    A single process gets a process group only with `even_alone`, for strategies that cannot run without one.
    """
    if _is_initialized() or (world_size() == 1 and not even_alone):
        return
    options: dict[str, Any] = {}
    if world_size() == 1:  # Without torchrun there is no address to meet at.
        options = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    try:
        dist.init_process_group(_BACKENDS.get(accelerator(), "gloo"), timeout=COLLECTIVE_TIMEOUT, **options)
    except ValueError as error:
        raise UserError(f"WORLD_SIZE is {world_size()}, but: {error}. Start with torchrun, or unset it.") from None


def gather(value: T, group: Any = None) -> list[T]:
    """Return on every rank the picklable `value` of each rank in the process `group`, in the order of the ranks."""
    if not _is_initialized() or dist.get_world_size(group) == 1:
        return [value]
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def barrier() -> None:
    """Wait until every rank has come here."""
    gather(None)


def run_on_all_ranks(function: Callable[[], T]) -> list[T]:
    """Call `function` on every rank, and return all ranks' results.

    An OSError, a TrainingError or a UserError on any rank is raised on all of them.
    """
    if world_size() == 1:
        return [function()]
    outcome: Any
    try:
        outcome = function()
    except (OSError, TrainingError, UserError) as error:
        outcome = error
    outcomes = gather(outcome)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def run_on_main(function: Callable[[], T]) -> T:
    """Call `function` on rank 0. Every rank waits, and gets its result or its error."""
    result: Any = run_on_all_ranks(lambda: function() if is_main() else None)[0]
    return result


@contextmanager
def entered_on_main(manager: AbstractContextManager[T]) -> Iterator[T]:
    """Enter `manager` on rank 0 before any rank runs the block, and leave it after all have. All get its value."""
    with ExitStack() as stack:
        yield run_on_main(lambda: stack.enter_context(manager))
        barrier()
        run_on_main(stack.close)


def map_across_ranks(function: Callable[[Sequence[Any]], Sequence[T]], items: Sequence[Any]) -> list[T]:
    """Return `function(items)` on every rank, with each computing a part. `function` gives one result per item."""
    parts = run_on_all_ranks(lambda: function(items[rank() :: world_size()]))
    return [parts[index % len(parts)][index // len(parts)] for index in range(len(items))]
