"""Calls the user's reward functions and tools, plain or async, with a limit on their time."""

import asyncio
import concurrent.futures
import functools
import inspect
import signal
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from framework.core.errors import first_line


class _TimeIsUp(BaseException):
    """It is no `Exception`, so that the function's own handlers let it pass."""


def call_all(calls: Sequence[Callable[[], Any]], seconds: float) -> list[Any]:
    """Return each call's result, or the exception that it raised. One that takes over `seconds` gives TimeoutError.

    Plain functions run in turn in this thread, since some of them use signals. Coroutines then run together, on one
    event loop that lasts as long as the process, so that their clients stay usable.
    """
    results: list[Any] = []
    for call in calls:
        try:
            with _time_limit(seconds):
                results.append(call())
        except _TimeIsUp:
            results.append(_too_slow(seconds))
        except (Exception, SystemExit) as error:
            results.append(error)
    waiting = {
        index: asyncio.run_coroutine_threadsafe(_outcome(result), _event_loop())
        for index, result in enumerate(results)
        if inspect.isawaitable(result)
    }
    concurrent.futures.wait(waiting.values(), seconds)
    for index, future in waiting.items():
        results[index] = _too_slow(seconds) if future.cancel() else future.result()
    return results


def describe_failure(error: BaseException) -> str:
    """Return the exception's type and message, and the place of the user's code where it was raised."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    place = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
    return f"{type(error).__name__} ({first_line(error)}){place}"


def _too_slow(seconds: float) -> TimeoutError:
    return TimeoutError(f"no result within train.rollout.timeout, which is {seconds:g} s")


async def _outcome(awaitable: Awaitable[object]) -> object:
    try:
        return await awaitable
    except (Exception, SystemExit) as error:
        return error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise `_TimeIsUp` in the block. Only the main thread, and only on POSIX, can be interrupted."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGURG"):
        yield
        return
    done = threading.Event()
    thread = threading.get_ident()

    def interrupt(number: int, frame: object) -> None:
        if not done.is_set():
            raise _TimeIsUp

    def watch() -> None:
        wait = seconds
        while not done.wait(wait):
            signal.pthread_kill(thread, signal.SIGURG)
            wait = 0.1  # A bare `except` may have caught it.

    previous = signal.signal(signal.SIGURG, interrupt)  # The function itself may use SIGALRM, as math-verify does.
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        signal.signal(signal.SIGURG, previous)
