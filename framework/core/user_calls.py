"""Calls the user's reward functions, tools and environments, plain or async, with a limit on their time.

Coroutines run on one event loop that lasts as long as the process, so that their clients stay usable. The calling
thread drives it, in `advance`, so that they can be interrupted as plain functions are.
"""

import asyncio
import contextvars
import ctypes
import inspect
import math
import os
import queue
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from framework.core import sqlite_queries
from framework.core.errors import first_line
from framework.core.loop_clock import LOOP_CLOCK
from framework.core.time_limit import WATCHDOG, Limit, TimeIsUp, run_limited

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_POLL_SECONDS = 0.05
_ROUNDS_WITHOUT_WAITING = 4
_STALLED_SHARE_THAT_HOLDS_UP = 0.25


class TooSlow(TimeoutError):
    """The result of a call that has passed its limit."""


class Worker:
    """A thread that makes one call after another, and that does not keep the process from ending."""

    def __init__(self) -> None:
        self.jobs = queue.SimpleQueue[Callable[[], None] | None]()
        self.is_stopped = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def stop(self, at_once: bool = False) -> None:
        """End the thread after its present call, or `at_once` at the next line of Python that it runs."""
        if at_once and not self.is_stopped:
            identity = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(TimeIsUp))
            sqlite_queries.interrupt(sqlite_queries.named_by(identity.value))
        self.is_stopped = True
        self.jobs.put(None)

    def _work(self) -> None:
        with suppress(TimeIsUp):
            for job in iter(self.jobs.get, None):
                job()


class Call:
    """One call, which starts when it is made. A plain function without a `worker` has then returned already.

    Args:
        function: What to call. If it returns an awaitable, that is awaited.
        seconds: Its limit. The time in which other calls keep this thread busy does not count. For a coroutine,
            nor does any other in which the event loop stands still.
        name: What a message calls it.
        scope: What is entered whenever its code runs, which for a coroutine is several times.
        worker: The thread on which to call it, if not this one.

    Attributes:
        result: Once `poll` has said that it is over, what it returned, or the exception that it raised.
        was_held_up: Whether it is a coroutine that has lost much of its time to others' long stalls of the loop.
    """

    def __init__(
        self,
        function: Callable[[], object],
        seconds: float,
        name: str = "a function",
        scope: AbstractContextManager[object] | None = None,
        worker: Worker | None = None,
    ) -> None:
        self.seconds = seconds
        self.name = name
        self.result: Any = None
        self.is_over = False
        self.was_held_up = False
        self._own_seconds = 0.0
        self._scope = scope or nullcontext()
        self._worker = worker
        self._returned: list[object] = []
        self._task: asyncio.Task[None] | None = None
        self._started = self._now()
        self._limit = Limit(name, time.monotonic() + (seconds if worker else 0))
        if worker is None:
            self._keep(partial(self.run_here, function))
            self.poll()
        else:
            WATCHDOG.add(self._limit)
            worker.jobs.put(partial(self._run_on_worker, function, _THREAD.loop()))

    def poll(self) -> bool:
        """Return whether the call is over. One that has passed its limit is ended."""
        if self.is_over:
            return True
        if self._returned and inspect.isawaitable(awaitable := self._returned[0]):
            self._returned.clear()
            context = contextvars.copy_context()
            context.run(_OWNER.set, self)
            waited = self._now() - self._started
            self._task = context.run(_THREAD.loop().create_task, self._await(awaitable))
            self._started = self._now() - waited  # A task has another clock.
            if inspect.iscoroutine(awaitable):  # A task that is cancelled before it starts never awaits it.
                self._task.add_done_callback(lambda task: awaitable.close())
        elif self._returned:
            self._end(self._returned[0])
        elif self._seconds_left() <= 0:
            self.cancel()
        return self.is_over

    def cancel(self) -> None:
        """End the call as one that has passed its limit."""
        if self._task is not None:
            self._task.cancel()
        elif self._returned and inspect.iscoroutine(self._returned[0]):
            self._returned[0].close()
        elif self._worker is not None and not self._returned:
            self._worker.stop(at_once=True)
        self._end(TimeIsUp())

    def run_here(self, function: Callable[[], Any]) -> Any:
        """Run a part of the call in this thread. A part that ends late fails, whatever its own handlers did."""
        seconds = self._seconds_left()
        folder = os.getcwd()
        started = time.monotonic()
        try:
            with LOOP_CLOCK.stalling(), self._scope:
                return run_limited(function, self.name, seconds)
        finally:
            os.chdir(folder)
            took = time.monotonic() - started
            _THREAD.busy_seconds += took
            self._own_seconds += took
            if took >= seconds:
                self.cancel()

    def _seconds_left(self) -> float:
        return self.seconds - self._own_seconds - (self._now() - self._started)

    def _now(self) -> float:
        """Return the time by a clock that stands still while this thread runs any call."""
        return time.monotonic() - _THREAD.busy_seconds if self._task is None else LOOP_CLOCK.free_seconds()

    def _end(self, result: object) -> None:
        if not self.is_over:
            too_slow = TooSlow(f"no result within train.rollout.timeout, which is {self.seconds:g} s")
            self.result = too_slow if isinstance(result, TimeIsUp) else result
            self.is_over = True
            WATCHDOG.remove(self._limit)

    def _keep(self, function: Callable[[], object]) -> None:
        try:
            self._returned.append(function())
        except (Exception, SystemExit, TimeIsUp, asyncio.CancelledError) as error:
            self._returned.append(error)

    def _run_on_worker(self, function: Callable[[], object], loop: asyncio.AbstractEventLoop) -> None:
        with self._scope:
            self._keep(function)
        loop.call_soon_threadsafe(loop.stop)

    async def _await(self, awaitable: Awaitable[object]) -> None:
        started = time.monotonic()
        stalled_before = LOOP_CLOCK.stalled_seconds() - self._own_seconds
        try:
            self._returned.append(await awaitable)
        except (Exception, SystemExit, TimeIsUp, BaseExceptionGroup, asyncio.CancelledError) as error:
            self._returned.append(error)
        stalled = LOOP_CLOCK.stalled_seconds() - self._own_seconds - stalled_before
        self.was_held_up = stalled > _STALLED_SHARE_THAT_HOLDS_UP * (time.monotonic() - started)
        asyncio.get_running_loop().stop()


_OWNER = contextvars.ContextVar[Call | None]("owner", default=None)


class _LimitedSteps(Coroutine[Any, Any, Any]):
    """The coroutine of a task that a call has started. Until that call is over, each step is a part of it."""

    def __init__(self, coroutine: Any, call: Call) -> None:
        self._coroutine = coroutine
        self._call = call

    def send(self, value: object) -> Any:
        return self._step(partial(self._coroutine.send, value))

    def throw(self, *error: Any) -> Any:
        return self._step(partial(self._coroutine.throw, *error))

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # anyio reads a coroutine's state.

    def _step(self, step: Callable[[], Any]) -> Any:
        if not self._call.is_over:
            return self._call.run_here(step)
        with LOOP_CLOCK.stalling():
            return run_limited(step, self._call.name, self._call.seconds)


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    call = _OWNER.get()
    return asyncio.Task(coroutine if call is None else _LimitedSteps(coroutine, call), loop=loop, **options)


class _ThreadState(threading.local):
    """What the calls that one thread makes have in common."""

    busy_seconds = 0.0
    _loop: asyncio.AbstractEventLoop | None = None

    def loop(self) -> asyncio.AbstractEventLoop:
        """Return this thread's event loop."""
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._loop.set_task_factory(_new_task)
        return self._loop


_THREAD = _ThreadState()


def advance(patience: float = math.inf) -> None:
    """Let the coroutines go on. Return when a call ends, after `patience` seconds, or when calls are due for a poll."""
    loop = _THREAD.loop()
    outer = asyncio._get_running_loop()  # A notebook runs a loop of its own in this thread.
    asyncio._set_running_loop(None)
    try:
        for _ in range(1 if patience > 0 else _ROUNDS_WITHOUT_WAITING):
            timer = loop.call_later(min(patience, _POLL_SECONDS), loop.stop)
            with LOOP_CLOCK.driving():
                loop.run_forever()
            timer.cancel()
    finally:
        asyncio._set_running_loop(outer)


def call_all(calls: Sequence[Callable[[], Any]], seconds: float) -> list[Any]:
    """Return each call's result, or the exception that it raised. One that takes over `seconds` gives TimeoutError.

    Plain functions run in turn in this thread, since some of them use signals. Coroutines then run together.
    """
    started = [Call(call, seconds, f"the function '{name_of(call)}'") for call in calls]
    while [call for call in started if not call.poll()]:
        advance()
    if any(isinstance(call.result, TooSlow) for call in started):
        advance(0)  # Tasks that were cancelled can now clean up.
    return [call.result for call in started]


def name_of(function: object) -> str:
    """Return the name of a function, of the function in a `partial`, or of an object's class."""
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Return the frames of an exception, outermost first, without those of this package."""
    return [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_PACKAGE)]


def describe_failure(error: BaseException) -> str:
    """Return the exception's type and message, and the place of the user's code where it was raised."""
    frames = users_frames(error)
    place = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
    kind = TimeoutError if isinstance(error, TooSlow) else type(error)
    return f"{kind.__name__} ({first_line(error)}){place}"
