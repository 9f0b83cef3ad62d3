"""Measures the host's memory, and tunes glibc's allocator and Python's garbage collector."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from framework.core.runtime import cgroups

# Giving the heap's holes back costs page faults in the next pass, so a step of fewer passes keeps them.
_MIN_PASSES_TO_TRIM = 8
# The parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def free_host_memory() -> int:
    """Return the machine's available bytes, or fewer if a container's limit leaves fewer."""
    available = psutil.virtual_memory().available
    left = cgroups.memory_left()
    return available if left is None else min(available, left)


def peak_host_memory() -> int:
    """Return this process's largest resident size so far, in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts in KiB.


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Collect only young objects in the block. While libraries load, each full collection would walk all of them."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class _Allocator:
    """Controls glibc's malloc. With another C library it does nothing."""

    _libc: ctypes.CDLL | None = None

    def keep_freed_memory(self) -> None:
        """Reuse freed tensors' memory, instead of handing it back and faulting it in again in every pass.

        A user who has tuned the allocator through the environment keeps those settings.
        """
        tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
        if platform.libc_ver()[0] == "glibc" and not tuned:
            self._libc = ctypes.CDLL(None)
            self._libc.mallopt(_M_TRIM_THRESHOLD, -1)
            self._libc.mallopt(_M_MMAP_MAX, 0)

    def after_pass(self, passes: int) -> None:
        """Give free heap memory back to the system after a pass, if the step has many `passes`.

        Tensors of varying sizes leave holes in the heap, with which memory would creep up over a long step.
        """
        if passes >= _MIN_PASSES_TO_TRIM:
            self.release()

    def release(self) -> None:
        """Give free heap memory back to the system now."""
        if self._libc is not None:
            self._libc.malloc_trim(0)


ALLOCATOR = _Allocator()
