"""Decodes and scales images on threads before a pass needs them, within a bounded amount of memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from framework.data.images.picture import PlacedImage

Group = tuple[PlacedImage, ...]
"""The images that a tower takes in one call."""
Inputs = dict[str, Tensor]

MOST_BYTES = 2**28
_MOST_THREADS = 4
_MOST_WAITING = 2**12


class InputsAhead:
    """Calls `prepare` ahead of time for the groups that it is told of, and at once for any other."""

    def __init__(self, prepare: Callable[[Group], Inputs], most_bytes: int = MOST_BYTES) -> None:
        self._prepare = prepare
        self._most_bytes = most_bytes
        self._pool = ThreadPoolExecutor(max(1, min(_MOST_THREADS, (os.cpu_count() or 1) // 2)))
        self._lock = threading.Lock()
        self._waiting: deque[Group] = deque(maxlen=_MOST_WAITING)
        self._begun: dict[Group, Future[Inputs]] = {}

    def expect(self, groups: Iterable[Group], is_next: bool = False) -> None:
        """Queue groups in the order in which they will be taken, and with `is_next` before those that are queued."""
        with self._lock:
            new = [group for group in dict.fromkeys(groups) if group not in self._begun]
            known = set(new)
            others = [group for group in self._waiting if group not in known]
            self._waiting = deque([*new, *others] if is_next else [*others, *new], _MOST_WAITING)
            self._begin_more()

    def take(self, group: Group) -> Inputs:
        """Return the group's inputs, and forget them."""
        with self._lock:
            future = self._begun.pop(group, None)
            if future is None and group in self._waiting:
                self._waiting.remove(group)
                if self._begun:  # The oldest has been overtaken, and may never be taken.
                    self._begun.pop(next(iter(self._begun))).cancel()
            self._begin_more()
        return self._prepare(group) if future is None else future.result()

    def _begin_more(self) -> None:
        used = sum(map(_size, self._begun))
        while self._waiting and (not self._begun or used + _size(self._waiting[0]) <= self._most_bytes):
            group = self._waiting.popleft()
            self._begun[group] = self._pool.submit(self._prepare, group)
            used += _size(group)


def _size(group: Group) -> int:
    return sum(image.form.input_bytes for image in group)
