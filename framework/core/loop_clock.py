"""The time in which the event loop of the user's calls is free to run.

The loop stands still during the model's passes and while any call computes. No answer can be read then, so that time
must count against no limit on a wait.
"""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

LONG_STALL_SECONDS = 0.2
_SHORTEST_CHECK_SECONDS = 0.01


class _LoopClock(threading.local):
    """The clock of one thread's loop.

    Attributes:
        is_driven: Whether the thread is inside the loop.
    """

    def __init__(self) -> None:
        self.is_driven = False
        self._is_free = False
        self._since = time.monotonic()
        self._free = 0.0
        self._stalled = 0.0

    def free_seconds(self) -> float:
        """Return for how long the loop has been free to run, in all."""
        return self._free + (time.monotonic() - self._since if self._is_free else 0.0)

    def stalled_seconds(self) -> float:
        """Return the sum of the loop's long stalls."""
        present = 0.0 if self._is_free else time.monotonic() - self._since
        return self._stalled + (present if present >= LONG_STALL_SECONDS else 0.0)

    @contextmanager
    def driving(self) -> Iterator[None]:
        """Mark a block that runs the loop."""
        was_driven = self.is_driven
        self.is_driven = True
        try:
            with self._being(free=True):
                yield
        finally:
            self.is_driven = was_driven

    @contextmanager
    def stalling(self) -> Iterator[None]:
        """Mark a block that keeps the loop from running."""
        with self._being(free=False):
            yield

    @contextmanager
    def _being(self, free: bool) -> Iterator[None]:
        was_free = self._is_free
        self._switch(free)
        try:
            yield
        finally:
            self._switch(was_free)

    def _switch(self, is_free: bool) -> None:
        if is_free != self._is_free:
            self._free = self.free_seconds()
            self._stalled = self.stalled_seconds()
            self._since = time.monotonic()
            self._is_free = is_free


LOOP_CLOCK = _LoopClock()


def free_time() -> float:
    """Return the time as a coroutine should count it. On any other loop, that is `time.monotonic()`."""
    return LOOP_CLOCK.free_seconds() if LOOP_CLOCK.is_driven else time.monotonic()


@asynccontextmanager
async def free_timeout(seconds: float) -> AsyncIterator[None]:
    """Limit a block as `asyncio.timeout` does, but by `free_time`."""
    loop = asyncio.get_running_loop()
    deadline = free_time() + seconds
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        if (left := deadline - free_time()) > 0:
            timer = loop.call_later(max(left, _SHORTEST_CHECK_SECONDS), check)
        else:
            limit.reschedule(loop.time())

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds, check)
        try:
            yield
        finally:
            timer.cancel()
