"""Prints the Python and the native stacks of all threads when the process dies of a fatal signal, such as SIGSEGV.

faulthandler prints the Python stacks, and then passes the signal to torch's handler, which prints the native ones.
That handler allocates memory, so it waits for ever if the crash came while malloc held its lock. A rank that hangs
would idle all the others, so faulthandler writes through a small process, `crash_watcher.py`, which sets a deadline.
"""

import atexit
import ctypes
import faulthandler
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from framework.core.private import torch_names

# How long a crashed process may take over its stacks before it is killed.
PRINTING_SECONDS = 20.0
_STDERR = 2
_SIGNAL_STACK_BYTES = 2**20


class _SignalStack(ctypes.Structure):
    """Linux's `stack_t`."""

    _fields_ = (("start", ctypes.c_void_p), ("flags", ctypes.c_int), ("size", ctypes.c_size_t))


class _CrashStacks:
    """Owns this process's handlers of fatal signals, and its watcher."""

    def __init__(self) -> None:
        self._pipe: int | None = None
        self._watcher = 0
        if sys.platform == "linux":
            os.register_at_fork(after_in_child=self._leave_watcher)
            atexit.register(self._end_watcher)

    def enable(self) -> None:
        """Print the stacks to the standard error output from now on. A second call changes nothing.

        The native stacks need Linux, and a call from the main thread.
        """
        if self._pipe is not None:
            return
        if not _can_print_native_stacks():
            faulthandler.enable(_STDERR)
            return
        self._pipe = self._start_watcher()
        faulthandler.disable()  # The handler that is installed last runs first, and faulthandler's cannot hang.
        _set_native_handler(True)
        faulthandler.enable(self._pipe)
        _enlarge_signal_stack()

    def uses(self, signal_number: int) -> bool:
        """Return whether torch's native handler, which Python cannot see, needs this signal to reach every thread."""
        return self._pipe is not None and signal_number == signal.SIGUSR2

    def _start_watcher(self) -> int:
        """Return the pipe to a new watcher, which ends when the pipe is closed."""
        script = Path(__file__).with_name("crash_watcher.py")
        command = [sys.executable, "-I", "-S", str(script), str(os.getpid()), str(PRINTING_SECONDS)]
        read_end, write_end = os.pipe()
        self._watcher = os.posix_spawn(
            sys.executable,
            command,
            os.environ,
            file_actions=[(os.POSIX_SPAWN_DUP2, read_end, 0)],
            # Ctrl-C and schedulers send these to all of a job's processes, and the rank then still has to save.
            setsigmask=[signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2],
        )
        os.close(read_end)
        return write_end

    def _leave_watcher(self) -> None:
        """Go on with the Python stacks alone, which need no deadline. A forked child must not set off its parent's."""
        if self._pipe is None:
            return
        faulthandler.disable()
        _set_native_handler(False)
        faulthandler.enable(_STDERR)
        os.close(self._pipe)
        self._pipe = None

    def _end_watcher(self) -> None:
        """Stop before the interpreter removes faulthandler, after which nothing would start the deadline."""
        if self._pipe is not None:
            self._leave_watcher()
            with suppress(ChildProcessError, ProcessLookupError):
                os.kill(self._watcher, signal.SIGKILL)
                os.waitpid(self._watcher, 0)


def _can_print_native_stacks() -> bool:
    if sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
        return False
    # torch's handler takes SIGUSR2 as well, and crashes on one that the process was told to ignore.
    return signal.getsignal(signal.SIGUSR2) != signal.SIG_IGN


def _enlarge_signal_stack() -> None:
    """torch's handler runs on faulthandler's small stack, which lies in the heap, and would write past its end."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    start = libc.malloc(ctypes.c_size_t(_SIGNAL_STACK_BYTES))  # It is never freed, since a signal may come at any time.
    libc.sigaltstack(ctypes.byref(_SignalStack(start, 0, _SIGNAL_STACK_BYTES)), None)


def _set_native_handler(is_on: bool) -> None:
    """Install or remove torch's handler. It counts SIGINT as fatal, so that signal gets its own handler back."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    torch_names.set_print_stack_traces_on_fatal_signal(is_on)
    signal.signal(signal.SIGINT, on_interrupt or signal.SIG_DFL)


CRASH_STACKS = _CrashStacks()
