"""Holds the user's code to a time limit, whether it waits, keeps the GIL, or catches the interruption.

Code on the main thread is interrupted by a signal. A timer of CPU time sends it to code that computes, and needs no
GIL for that. A watching thread sends it to code that waits. A query of SQLite is ended through its connection.
Where nothing helps, the process ends.
"""

import faulthandler
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

from framework.core import sqlite_queries

T = TypeVar("T")

GRACE_SECONDS = 15.0
"""How long code that cannot be interrupted may overrun its limit before the process ends."""
_TICK_SECONDS = 0.05
_CLEAN_UP_SECONDS = 0.2
_STDERR = 2
_SECONDS_TO_SEEK_UNNAMED = 0.3
_SECONDS_TO_END_ALL_QUERIES = 3.0


class TimeIsUp(BaseException):
    """It is no `Exception`, so that the function's own handlers let it pass."""


@dataclass(eq=False)
class Limit:
    """The time that a piece of code has.

    Attributes:
        name: What messages call the code.
        deadline: When the time is up, by `time.monotonic`.
        interrupted_at: When it was first interrupted.
        searches: How many searches of the whole process there have been for a query on which it may be stuck.
    """

    name: str
    deadline: float
    interrupted_at: float = math.inf
    searches: int = 0


class _Watchdog:
    """Watches the limits of all the code that is running."""

    def __init__(self) -> None:
        self.on_main: Limit | None = None
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._limits: set[Limit] = set()
        self._lock = threading.Lock()
        self._is_watching = False
        self._last_resort = 0.0

    def add(self, limit: Limit) -> None:
        """Watch this limit until it is removed."""
        with self._lock:
            self._limits.add(limit)
            self._postpone_last_resort(limit.deadline)
            if not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch, daemon=True).start()

    def remove(self, limit: Limit) -> None:
        """Stop watching this limit."""
        with self._lock:
            self._limits.discard(limit)

    def interrupt(self, number: int, frame: FrameType | None) -> None:
        """Handle the signal. After its first interruption, code has a moment for its `finally` blocks."""
        limit = self.on_main
        now = time.monotonic()
        if limit is None or now < limit.deadline or frame is None or frame.f_code is run_limited.__code__:
            return
        if not 0 <= now - limit.interrupted_at < _CLEAN_UP_SECONDS:
            limit.interrupted_at = min(limit.interrupted_at, now)
            raise TimeIsUp

    def _postpone_last_resort(self, deadline: float) -> None:
        """faulthandler's timer needs no GIL. It prints the stacks and ends the process unless it is set again."""
        now = time.monotonic()
        wanted = max(deadline, now) + GRACE_SECONDS
        if wanted > self._last_resort:
            self._last_resort = wanted + 1
            faulthandler.dump_traceback_later(min(self._last_resort - now, 1e8), exit=True, file=_STDERR)

    def _watch(self) -> None:
        pause = _TICK_SECONDS
        while True:
            time.sleep(pause)
            with self._lock:
                if not self._limits:
                    faulthandler.cancel_dump_traceback_later()
                    self._last_resort = 0.0
                    self._is_watching = False
                    return
                self._postpone_last_resort(0.0)
            limit = self.on_main
            pause = _TICK_SECONDS
            if limit is not None and (overrun := time.monotonic() - limit.deadline) >= 0:
                if overrun > GRACE_SECONDS:
                    _end_process(limit)
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGPROF)
                _end_queries(limit, overrun)
                pause = _TICK_SECONDS / 10  # A loop over a batch may catch it once for each item.


WATCHDOG = _Watchdog()


def run_limited(function: Callable[[], T], name: str, seconds: float) -> T:
    """Call `function` in this thread. If that is the main thread, on POSIX, `TimeIsUp` is raised in it after `seconds`.

    The function may catch that, so the caller must also look at the clock.
    """
    is_interruptible = threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGPROF")
    limit = Limit(name, time.monotonic() + seconds)
    outer = WATCHDOG.on_main
    WATCHDOG.add(limit)
    if is_interruptible:
        # The function itself may use SIGALRM, as math-verify does. The handler stays, since a signal may be under way.
        if signal.getsignal(signal.SIGPROF) != WATCHDOG.interrupt:
            signal.signal(signal.SIGPROF, WATCHDOG.interrupt)
        timer = signal.setitimer(signal.ITIMER_PROF, _TICK_SECONDS, _TICK_SECONDS)
        WATCHDOG.on_main = limit
    try:
        return _invoke(function)
    finally:
        if is_interruptible:
            WATCHDOG.on_main = outer
            signal.setitimer(signal.ITIMER_PROF, *timer)
        WATCHDOG.remove(limit)


def _invoke(function: Callable[[], T]) -> T:
    """Give a built-in function a frame in which it may be interrupted, which that of `run_limited` never is."""
    return function()


def _end_queries(limit: Limit, overrun: float) -> None:
    """Interrupt the connections on which the main thread may be stuck, and more of them the longer it is."""
    connections = sqlite_queries.named_by(threading.main_thread().ident or 0) if overrun > _TICK_SECONDS else []
    if overrun > _SECONDS_TO_SEEK_UNNAMED * (limit.searches + 1):
        limit.searches += 1
        is_desperate = overrun > _SECONDS_TO_END_ALL_QUERIES
        connections += sqlite_queries.every_connection() if is_desperate else sqlite_queries.unnamed()
    if WATCHDOG.on_main is limit:
        sqlite_queries.interrupt(connections)


def _end_process(limit: Limit) -> None:
    message = (
        f"error: {limit.name} has passed train.rollout.timeout and cannot be interrupted, so the process ends here "
        "without saving. The same command would make the same call again. First give that code a time limit of its "
        "own, or run it in a subprocess. Then train.resume_despite=code continues from the last checkpoint.\n"
    )
    os.write(_STDERR, message.encode())
    faulthandler.dump_traceback(_STDERR)
    os._exit(1)
