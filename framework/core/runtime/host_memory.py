"""Host memory: how much there is, and glibc's allocator tuned for tensors."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path

import psutil

# Giving the heap's holes back costs page faults in the next pass, so a step of fewer passes keeps them.
LONG_STEP = 8


def free_host_memory() -> int:
    """The machine's, or less under a container's limit."""
    free, group = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    with suppress(KeyError, OSError, ValueError):  # No limit reads "max".
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((group / "memory.max").read_text()) - int(used))
    return free


def peak_host_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class _Heap:
    def __init__(self) -> None:
        self._libc: ctypes.CDLL | None = None

    def keep_freed_memory(self) -> None:
        """Reuse freed tensors' memory, instead of handing it back and faulting it in again in every pass.

        A user who has tuned the allocator through the environment keeps those settings.
        """
        tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
        if platform.libc_ver()[0] == "glibc" and not tuned:
            m_trim_threshold, m_mmap_max = -1, -4
            self._libc = ctypes.CDLL(None)
            self._libc.mallopt(m_trim_threshold, -1)
            self._libc.mallopt(m_mmap_max, 0)

    def after_pass(self, passes: int) -> None:
        """Tensors of ever other sizes leave holes, with which memory would creep up over a step of many `passes`."""
        if self._libc is not None and passes >= LONG_STEP:
            self._libc.malloc_trim(0)


ALLOCATOR = _Heap()
