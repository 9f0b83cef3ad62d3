"""Chooses the thread for each plain function that an episode calls, and calls it there.

A function runs on the main thread, where signals work and its time limit holds against anything. One that waits would
hold up all episodes there, so it runs on its episode's own thread, unless its code needs the main one.
"""

import inspect
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from framework.core.user_calls import Call, Worker
from framework.rl.calling.draws import SeededGenerators, ThreadGenerators, draws_by_thread, is_global_draw, seed_from
from framework.rl.calling.outcomes import Outcome
from framework.rl.calling.reach import reach_of

PIN = "runs_in_threads"
"""The attribute of a function or class by which the user makes the choice."""
_WAITS = {"sleep", "requests", "httpx", "urlopen", "urllib3", "socket", "subprocess", "openai", "anthropic"}
_NEEDS_MAIN_THREAD = {"signal", "_signal", "math_verify", "redirect_stdout", "redirect_stderr", "eval", "exec", "torch"}
_BINDS_TO_A_THREAD = {"sqlite3", "_sqlite3", "playwright", "chdir", "putenv"}
_WRITES_FILES = {"write", "write_text", "write_bytes"}
_IDLE_SECONDS = 0.05
_BUSY_SHARE_OF_WAITING = 0.1


@dataclass
class Until:
    """Suspends an episode's coroutine, which hands `awaited` to the feed that runs it."""

    awaited: object

    def __await__(self) -> Generator[object, Any, Any]:
        return (yield self.awaited)


@dataclass
class _Habit:
    """What is known of a function: the thread that it must have, if any, and how it has spent its time."""

    pinned_to_threads: bool | None
    names_a_wait: bool = False
    seconds: float = 0.0
    busy_seconds: float = 0.0

    @property
    def waits(self) -> bool:
        is_idle = self.seconds > _IDLE_SECONDS and self.busy_seconds < _BUSY_SHARE_OF_WAITING * self.seconds
        return self.names_a_wait or is_idle


class Habits:
    """Remembers the functions of a run. While it is entered, they may be called on threads."""

    def __init__(self) -> None:
        self._habits: dict[str, _Habit] = {}
        self._stack = ExitStack()
        self._has_threads = False

    def __enter__(self) -> None:
        self._has_threads = False

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def of(self, name: str, function: Callable[..., object]) -> _Habit:
        """Return the habit of the function that has this name."""
        if name not in self._habits:
            self._habits[name] = _read_habit(function)
        return self._habits[name]

    def new_worker(self) -> Worker:
        """Return a thread for an episode."""
        if not self._has_threads:
            self._has_threads = True
            self._stack.enter_context(draws_by_thread())
        return Worker()


def _read_habit(function: Callable[..., object]) -> _Habit:
    inner = function
    while isinstance(inner, partial) and not hasattr(inner, PIN):
        inner = inner.func
    owner = getattr(inner, "__self__", None)
    pin = getattr(inner, PIN, getattr(owner, PIN, None))
    if inspect.iscoroutinefunction(function) or pin is not None:
        return _Habit(bool(pin) and not inspect.iscoroutinefunction(function))
    reach = reach_of(function)
    names = reach.names
    methods = [] if owner is None else [one for _, one in inspect.getmembers(type(owner), inspect.isfunction)]
    needs_main = (
        names & _NEEDS_MAIN_THREAD
        or (names | reach_of(*methods).names) & _BINDS_TO_A_THREAD
        or ({"sys", "stdout"} <= names and "subprocess" not in names)
        # A file of a fixed name, which a program is then run on, would be shared.
        or ("subprocess" in names and names & _WRITES_FILES and "tempfile" not in names)
        or any(map(is_global_draw, reach.values.values()))
    )
    return _Habit(False if needs_main else None, names_a_wait=bool(names & _WAITS))


def _is_bound_to_a_thread(owner: object) -> bool:
    values = getattr(owner, "__dict__", {}).values()
    return any(isinstance(value, sqlite3.Connection | sqlite3.Cursor | threading.local) for value in values)


class _Surroundings(SeededGenerators):
    """The generators of one call on the main thread, and the working folder of its episode."""

    def __init__(self, seed: int, caller: "Caller") -> None:
        super().__init__(seed)
        self.caller = caller

    def __enter__(self) -> None:
        os.chdir(self.caller.folder if os.path.isdir(self.caller.folder) else os.curdir)
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        try:
            self.caller.folder = os.getcwd()
        except FileNotFoundError:  # The episode has removed its folder.
            self.caller.folder = os.curdir


class Caller:
    """Makes the calls of one episode, one after another.

    Args:
        habits: What is known of the run's functions.
        seed: The numbers from which the calls' draws come.
        timeout: The seconds that a call may take.

    Attributes:
        folder: The working folder that its code has changed to.
        called: The names of the functions that it has called.
        outcomes: How the model's calls have ended.
    """

    def __init__(self, habits: Habits, seed: tuple[int, ...], timeout: float) -> None:
        self.habits = habits
        self.seed = seed
        self.timeout = timeout
        self.folder = os.curdir
        self.called: set[str] = set()
        self.outcomes: list[Outcome] = []
        self._count = 0
        self._worker: Worker | None = None
        self._latest: Call | None = None

    async def __call__(
        self,
        name: str,
        function: Callable[..., object],
        job: Callable[[], object] | None = None,
        seed: int | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Return what a call returns, or the exception that it raises.

        Args:
            name: What messages call the function. No other has this name.
            function: The user's function, which decides the thread.
            job: What calls it, if it takes arguments.
            seed: The seed of its draws, in place of the episode's next.
            timeout: Its limit, in place of the usual one.
        """
        self.called.add(name)
        self._count += 1
        seed = seed_from(*self.seed, self._count) if seed is None else seed
        habit = self.habits.of(name, function)
        on_thread = habit.pinned_to_threads
        if on_thread is None:
            on_thread = habit.waits and not _is_bound_to_a_thread(getattr(function, "__self__", None))
        if on_thread:
            if self._worker is None or self._worker.is_stopped:
                self._worker = self.habits.new_worker()
            call = Call(job or function, timeout or self.timeout, name, ThreadGenerators(seed), self._worker)
        else:
            started = time.monotonic()
            busy = time.thread_time()
            call = Call(job or function, timeout or self.timeout, name, _Surroundings(seed, self))
            habit.seconds += time.monotonic() - started
            habit.busy_seconds += time.thread_time() - busy
        self._latest = call
        await Until(call)
        return call.result

    @property
    def was_held_up(self) -> bool:
        """Whether the latest call has spent much of its time waiting for the event loop to run."""
        return self._latest is not None and self._latest.was_held_up

    def cancel(self) -> None:
        """End any call that is under way."""
        if self._latest is not None and not self._latest.is_over:
            self._latest.cancel()

    async def close(self) -> None:
        """Wait for any call that is under way, and let the episode's thread end."""
        if self._latest is not None:
            await Until(self._latest)
        if self._worker is not None:
            self._worker.stop()
