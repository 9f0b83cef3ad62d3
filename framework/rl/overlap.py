"""Runs episodes on a server while a step trains.

Only the server's client gets a thread. The episodes, and so all of the user's code, stay where they are without
overlap, since time limits need the main thread's signals, and each call seeds the process's random generators.
"""

import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Self, TypeVar

from framework.core.runtime import distributed
from framework.engine import Request, Sample
from framework.rl.episode_feed import EpisodeFeed
from framework.rl.episodes import TurnKey
from framework.rl.served_model import ServedPolicy
from framework.rl.source import Playing, Rollouts

T = TypeVar("T")
_IDLE_SECONDS = 1.0
_POLL_SECONDS = 0.005


class OverlappedRollouts:
    """The `SideWork` of a step that has a server answer a batch of episodes. All ranks use it together.

    Args:
        playing: What `RolloutSource.playing` has returned for the episodes.
        policy: The server.
        receive: Is given the scored episodes, once.
    """

    def __init__(
        self, playing: AbstractContextManager[Playing], policy: ServedPolicy, receive: Callable[[Rollouts], None]
    ) -> None:
        self._playing = playing
        self._policy = policy
        self._receive = receive
        self._stack = ExitStack()
        self._batch: Playing | None = None
        self._relay: _Relay | None = None
        self._serving = Future[None]()

    def __enter__(self) -> Self:
        policy = self._policy
        with ExitStack() as stack:
            self._batch = stack.enter_context(self._playing)
            if distributed.is_main():
                self._relay = relay = _Relay(self._batch.feed)
                thread = stack.enter_context(ThreadPoolExecutor(1))
                stack.callback(relay.close)
                self._serving = thread.submit(policy.client.serve, relay, policy.sampling, policy.stop_tokens)
            self.advance()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._batch = None
        self._relay = None
        self._stack.close()

    def advance(self) -> None:
        """Let each episode go on whose sample or call is ready."""
        if self._relay is not None:
            self._relay.exchange()

    def finish(self) -> None:
        """Wait for the episodes, score them and hand them over, unless that has been done."""
        if self._batch is not None:
            distributed.run_on_main(self._wait)
            rollouts = self._batch.scored()
            self.__exit__()
            self._receive(rollouts)

    def _wait(self) -> None:
        assert self._relay is not None
        while not self._relay.feed.is_finished:
            if self._serving.done():  # The relay is open, so the client has failed.
                self._serving.result()
            self._relay.exchange(may_wait=True)


class _Relay:
    """The `Feed` of a sampler on another thread. The main thread passes on what is in it, in `exchange`."""

    def __init__(self, feed: EpisodeFeed) -> None:
        self.feed = feed
        self.is_finished = False
        self._requests = queue.SimpleQueue[list[tuple[TurnKey, Request]]]()
        self._samples = queue.SimpleQueue[tuple[TurnKey, Sample]]()
        self._unanswered = 0

    def take(self, patience: float) -> list[tuple[TurnKey, Request]]:
        return [request for requests in _all_of(self._requests, patience) for request in requests]

    def give(self, key: TurnKey, sample: Sample) -> None:
        self._samples.put((key, sample))

    def exchange(self, may_wait: bool = False) -> None:
        """Give the episodes their samples, and the sampler their new requests."""
        if self.feed.is_finished:
            return
        for key, sample in _all_of(self._samples, _POLL_SECONDS if may_wait and self._unanswered else 0):
            self._unanswered -= 1
            self.feed.give(key, sample)
        if requests := self.feed.take(_IDLE_SECONDS if may_wait and not self._unanswered else 0):
            self._unanswered += len(requests)
            self._requests.put(requests)

    def close(self) -> None:
        """Let the sampler return."""
        self.is_finished = True
        self._requests.put([])


def _all_of(waiting: queue.SimpleQueue[T], patience: float) -> list[T]:
    """Empty a queue, after waiting up to `patience` seconds for its first item."""
    items = []
    with suppress(queue.Empty):
        items.append(waiting.get(timeout=patience))
        while True:
            items.append(waiting.get_nowait())
    return items
