"""The processes of a run. Every function here also works in one process, without torch.distributed."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from framework.core.errors import TrainingError, UserError

T = TypeVar("T")
# The others wait this long while one rank tokenizes or exports. A rank that fails ends the wait at once.
COLLECTIVE_TIMEOUT = timedelta(hours=24)
_BACKENDS = {"cuda": "cpu:gloo,cuda:nccl", "npu": "cpu:gloo,npu:hccl"}


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if _joined() else int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return dist.get_rank() if _joined() else int(os.environ.get("RANK", "0"))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def is_main() -> bool:
    return rank() == 0


def accelerator() -> str:
    """`cuda`, `npu`, or `cpu` if this machine has neither."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found is not None and found.type in _BACKENDS else "cpu"


def join(even_alone: bool = False) -> None:
    """Connect to the other processes that torchrun started. A tensor's device then picks gloo, NCCL or HCCL."""
    if _joined() or (world_size() == 1 and not even_alone):
        return
    alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if world_size() == 1 else {}
    try:
        dist.init_process_group(_BACKENDS.get(accelerator(), "gloo"), timeout=COLLECTIVE_TIMEOUT, **alone)
    except ValueError as error:
        raise UserError(f"WORLD_SIZE is {world_size()}, but: {error}. Start with torchrun, or unset it.") from None


def gather(value: T, group: Any = None) -> list[T]:
    """Every rank's `value`, on every rank."""
    if not _joined() or dist.get_world_size(group) == 1:
        return [value]
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def barrier() -> None:
    gather(None)


def run_on_all_ranks(function: Callable[[], T]) -> list[T]:
    """Call `function` on every rank, for all results. A foreseen error on any rank is raised on all of them."""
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
    """Rank 0 enters `manager` before any rank runs the block, and leaves it after all have."""
    with ExitStack() as stack:
        yield run_on_main(lambda: stack.enter_context(manager))
        barrier()
        run_on_main(stack.close)


def map_across_ranks(function: Callable[[Sequence[Any]], Sequence[T]], items: Sequence[Any]) -> list[T]:
    """`function(items)`, of which each rank does a part."""
    parts = run_on_all_ranks(lambda: function(items[rank() :: world_size()]))
    return [parts[index % len(parts)][index // len(parts)] for index in range(len(items))]
