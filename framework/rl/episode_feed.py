"""The feed that runs episodes. Each goes on as soon as what it waits for is there, so none waits for another."""

import math
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from framework.core.user_calls import advance
from framework.engine import Request, Sample
from framework.rl.episodes import TurnKey

Running = Coroutine[Any, Any, None]


class EpisodeFeed:
    """Runs coroutines that wait, through `Until`, for the sample of a key and a request, or for an object's `poll`.

    They run in `take`, and so on the sampler's thread and outside any event loop.

    Args:
        coroutines: The episodes.
        on_end: Is told the index of each that ends. It may raise, to end them all.

    Attributes:
        failure: What a coroutine or `on_end` has raised.
    """

    def __init__(self, coroutines: Iterable[Running], on_end: Callable[[int], None] = lambda index: None) -> None:
        self.on_end = on_end
        self.failure: Exception | None = None
        self._running = dict(enumerate(coroutines))
        self._ready: list[tuple[int, Sample | None]] = [(index, None) for index in self._running]
        self._sampling: dict[TurnKey, int] = {}
        self._waiting: dict[int, Any] = {}

    @property
    def is_finished(self) -> bool:
        return self.failure is not None or not self._running

    def give(self, key: TurnKey, sample: Sample) -> None:
        self._ready.append((self._sampling.pop(key), sample))

    def take(self, patience: float) -> list[tuple[TurnKey, Request]]:
        deadline = time.monotonic() + patience
        try:
            requests = self._go_on(0)
            while not (requests or self.is_finished) and self._waiting and time.monotonic() < deadline:
                requests = self._go_on(deadline - time.monotonic())
        except Exception as error:
            self.failure = error
            return []
        return requests

    def finish(self) -> None:
        """Run coroutines that need no samples to their end."""
        while not self.is_finished:
            self.take(math.inf)

    def cancel(self) -> None:
        """Drop the coroutines that have not ended. Any calls that they wait for go on."""
        for coroutine in self._running.values():
            coroutine.close()
        self._waiting.clear()
        self._running.clear()

    def _go_on(self, patience: float) -> list[tuple[TurnKey, Request]]:
        if self._waiting:
            advance(patience)
        over = [index for index, awaited in self._waiting.items() if awaited.poll()]
        ready = [*self._ready, *((index, None) for index in over)]
        self._ready = []
        return [request for index, sample in ready if (request := self._resume(index, sample)) is not None]

    def _resume(self, index: int, sample: Sample | None) -> tuple[TurnKey, Request] | None:
        """Run a coroutine until it has to wait, and return its request if it waits for a sample."""
        self._waiting.pop(index, None)
        try:
            awaited = self._running[index].send(sample)
            while not isinstance(awaited, tuple) and awaited.poll():
                awaited = self._running[index].send(None)
        except StopIteration:
            del self._running[index]
            self.on_end(index)
            return None
        if not isinstance(awaited, tuple):
            self._waiting[index] = awaited
            return None
        self._sampling[awaited[0]] = index
        return awaited
