"""Coordinates the processes of a run. Every function here also works in one process, without torch.distributed."""

import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from framework.core.errors import TrainingError, UserError, first_line
from framework.core.runtime.crash_stacks import CRASH_STACKS
from framework.core.runtime.network import interface_towards_peers

T = TypeVar("T")
# The other ranks wait this long while one rank tokenizes or exports. A rank that fails ends the wait at once.
WAITING_TIMEOUT = timedelta(hours=24)
_JOINING_TIMEOUT = timedelta(minutes=30)
# NFS remembers for up to a minute that a name does not exist.
SHARED_FOLDER_SECONDS = 90.0
_BACKENDS = {"cuda": "cpu:gloo,cuda:nccl", "npu": "cpu:gloo,npu:hccl"}
_waiting_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
_is_standing_in: ContextVar[bool] = ContextVar("is_standing_in", default=False)


def seconds_from_environment(name: str, default: float) -> float:
    """Return the positive number of seconds that the environment variable `name` sets, or else `default`."""
    text = os.environ.get(name, str(default))
    with suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise UserError(f"{name}: expected a number of seconds above 0, got '{text}'.")


def collective_timeout() -> timedelta:
    """Return how long a collective on tensors may take. A stuck one idles every device for that long."""
    return timedelta(seconds=seconds_from_environment("ESPALIER_COLLECTIVE_TIMEOUT", 1800))


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized() and not _is_standing_in.get()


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


@contextmanager
def standing_in_for(processes: int, per_machine: int) -> Iterator[None]:
    """Inside the block, this process checks and plans a run as the rank 0 of so many, and connects to none."""
    sizes = {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(per_machine)}
    before = {name: os.environ[name] for name in sizes if name in os.environ}
    token = _is_standing_in.set(True)
    os.environ.update(sizes)
    try:
        yield
    finally:
        _is_standing_in.reset(token)
        for name in sizes:
            del os.environ[name]
        os.environ.update(before)


def accelerator() -> str:
    """Return `cuda` or `npu`, or `cpu` if this machine has neither."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return found.type if found is not None and found.type in _BACKENDS else "cpu"


def join(even_alone: bool = False) -> None:
    """Connect to the other processes that torchrun started. A tensor's device then picks gloo, NCCL or HCCL.

    A single process gets a process group only with `even_alone`, for strategies that cannot run without one.
    From here on, a rank that dies of a fatal signal prints its stacks.
    """
    if _is_standing_in.get():
        return
    if not _is_initialized() and (world_size() > 1 or even_alone):
        _connect()
    if world_size() > 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        CRASH_STACKS.enable()


def _connect() -> None:
    backend = _BACKENDS.get(accelerator(), "gloo")
    ranks = world_size()
    if ranks == 1:  # Without torchrun there is no address to meet at.
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        return
    try:
        store, own_rank, _ = next(dist.rendezvous("env://", timeout=_JOINING_TIMEOUT))
        store = dist.PrefixStore(f"espalier/join/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        if interface := interface_towards_peers(store, own_rank, ranks):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        dist.init_process_group(backend, store=store, rank=own_rank, world_size=ranks, timeout=collective_timeout())
        _waiting_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=WAITING_TIMEOUT)
    except ValueError as error:
        raise UserError(f"WORLD_SIZE is {ranks}, but: {error}. Start with torchrun, or unset it.") from None
    except (OSError, RuntimeError) as error:
        raise TrainingError(
            f"the ranks cannot connect ({first_line(error)}). Check MASTER_ADDR, and set GLOO_SOCKET_IFNAME to the "
            "network interface that leads to the other machines."
        ) from None


def leave() -> None:
    """End all process groups, and with them gloo's threads, before the interpreter shuts down."""
    _waiting_groups.clear()
    dist.destroy_process_group()


def local_shard(tensor: Any) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or any other tensor as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def gather(value: T, group: "dist.ProcessGroup | None" = None) -> list[T]:
    """Return on every rank the picklable `value` of each rank in the process `group`, in the order of the ranks."""
    if not _is_initialized() or dist.get_world_size(group) == 1:
        return [value]
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, _waiting_groups.get(dist.group.WORLD) if group is None else group)
    return values


def group_of_equals(label: int) -> "dist.ProcessGroup":
    """Return a process group of the ranks that give the same `label`, which may wait long for one another."""
    labels = gather(label)
    members = [[index for index, other in enumerate(labels) if other == one] for one in sorted(set(labels))]
    own_group, _ = dist.new_subgroups_by_enumeration(members, timeout=WAITING_TIMEOUT, backend="gloo")
    return own_group


def barrier() -> None:
    """Wait until every rank has come here."""
    gather(None)


def run_on_all_ranks(function: Callable[[], T]) -> list[T]:
    """Call `function` on every rank, and return all ranks' results.

    An OSError, a TrainingError or a UserError on any rank is raised on all of them.
    """
    if world_size() == 1:
        return [function()]
    try:
        outcome: Any = function()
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


def run_once_per_machine(function: Callable[[], object]) -> None:
    """Call `function` on rank 0, and then on each other machine's first rank, which may share rank 0's files."""
    run_on_main(function)
    run_on_all_ranks(lambda: function() if local_rank() == 0 and not is_main() else None)


def wait_for(path: Path) -> bool:
    """Return whether a file or folder that another rank has made exists, giving a network file system time for it."""
    is_one_machine = int(os.environ.get("LOCAL_WORLD_SIZE", world_size())) == world_size()
    deadline = time.monotonic() + (0 if is_one_machine else SHARED_FOLDER_SECONDS)
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    return path.exists()


@contextmanager
def entered_on_main(manager: AbstractContextManager[T]) -> Iterator[T]:
    """Enter `manager` on rank 0 before any rank runs the block, and leave it after all have. All get its value."""
    with ExitStack() as stack:
        yield run_on_main(lambda: stack.enter_context(manager))
        barrier()
        run_on_main(stack.close)


def map_across_ranks(function: Callable[[Sequence[Any]], Sequence[T]], items: Sequence[Any]) -> list[T]:
    """Return `function(items)` on every rank, with each computing a part. `function` gives one result per item."""
    ranks = 1 if _is_standing_in.get() else world_size()
    parts = run_on_all_ranks(lambda: function(items[rank() :: ranks]))
    return [parts[index % len(parts)][index // len(parts)] for index in range(len(items))]
