"""Counts the launches and the host's waits of a simulated card, and limits its memory.

with counters.counting() as counts:
    trainer.train_step(batch)
assert counts.launches.total() <= 2000, counts.launches.most_common(10)
assert not counts.waits, counts.waits
"""

import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from tests.simulator import native

_SIMULATOR = f"{Path(__file__).parent}/"


class Wait(NamedTuple):
    """One place at which the host waits for the device.

    Attributes:
        line: The innermost line of Espalier on the stack, such as `framework/objectives/reward.py:50`. If there is
            none, it is the innermost line outside torch.
        reason: What was done there, such as `_local_scalar_dense` for `item()`, or `copy to host`.
        through: The line of another library that this line called, if the wait happened there.
    """

    line: str
    reason: str
    through: str = ""


@dataclass
class Counts:
    """What the card did inside a block, in any thread. It is filled in when the block ends.

    Attributes:
        launches: The kernels and copies, by operation. Views and allocations launch nothing.
        launches_by_dtype: The same, by the operation and its first tensor's type, such as `("mm", "BFloat16")`.
        waits: How often the host waited, by `Wait`.
    """

    launches: Counter = field(default_factory=Counter)
    launches_by_dtype: Counter = field(default_factory=Counter)
    waits: Counter = field(default_factory=Counter)


_waits = Counter()
_waits_are_errors = False
# Each thread that is capturing a graph has a list of the waits that it has tried, which are errors.
waits_in_captures: dict[int, list[Wait]] = {}


@contextmanager
def counting() -> Iterator[Counts]:
    """Count the launches and waits inside the block. Blocks may be nested."""
    counts = Counts()
    earlier_launches = _all_launches()
    earlier_waits = _waits.copy()
    try:
        yield counts
    finally:
        counts.launches_by_dtype.update(_all_launches() - earlier_launches)
        for (name, _), count in counts.launches_by_dtype.items():
            counts.launches[name] += count
        counts.waits.update(_waits - earlier_waits)


@contextmanager
def memory_limit(extra_bytes: int) -> Iterator[None]:
    """Inside the block, let the card hold only `extra_bytes` more than it holds now."""
    core = native.library()
    capacity = core.get_capacity()
    core.set_capacity(core.get_live_bytes() + extra_bytes)
    try:
        yield
    finally:
        core.set_capacity(capacity)


def add_launch(name: str, dtype: str = "") -> None:
    """Count one launch of a kernel that the core does not see."""
    native.library().add_launch(name.encode(), dtype.encode())


@contextmanager
def one_launch(name: str, dtype: str = "") -> Iterator[None]:
    """Count the block as one launch. The operations and waits by which it emulates that kernel are not counted."""
    add_launch(name, dtype)
    native.library().add_emulation_depth(1)
    try:
        yield
    finally:
        native.library().add_emulation_depth(-1)


def add_wait(reason: str) -> None:
    """Count one wait that the core does not see."""
    is_emulating = native.library().add_emulation_depth(0) > 0
    if not is_emulating and _record_wait(reason.encode()):
        raise RuntimeError(f"called a synchronizing CUDA operation: {reason}")


def set_sync_debug_mode(mode: int | str) -> None:
    """Make each wait raise in the mode `error`, as torch's function of this name does."""
    global _waits_are_errors
    _waits_are_errors = mode in ("error", 2)


def install() -> None:
    """Have the core report its waits."""
    native.library().set_wait_callback(_CALLBACK)


def _all_launches() -> Counter:
    launches = Counter()
    for line in native.library().list_launches().decode().splitlines():
        name, dtype, count = line.split("\t")
        launches[name, dtype] = int(count)
    return launches


def _record_wait(reason: bytes) -> bool:
    caller = None
    frame = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] != "framework":
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if caller is None and package != "torch" and not frame.f_code.co_filename.startswith(_SIMULATOR):
            caller = frame
        frame = frame.f_back
    if frame is not None:
        wait = Wait(_line(frame), reason.decode(), _line(caller))
    else:
        # The backward thread has no Python frames while it runs torch's own formulas.
        wait = Wait(_line(caller) or "the backward pass", reason.decode())
    _waits[wait] += 1
    if threading.get_ident() in waits_in_captures:
        waits_in_captures[threading.get_ident()].append(wait)
        return True
    return _waits_are_errors


def _line(frame: FrameType | None) -> str:
    """Return a frame's file, from its top package on, and its line."""
    if frame is None:
        return ""
    depth = len((frame.f_globals.get("__package__") or "").split("."))
    path = Path(*Path(frame.f_code.co_filename).parts[-depth - 1 :])
    return f"{path}:{frame.f_lineno}"


_CALLBACK = native.WaitCallback(_record_wait)
