"""Packs the next step's micro-batches in a background thread, while the present step runs."""

import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from framework.core.runtime.device import Runtime
from framework.data import Batch, Example, TokenBudget


@dataclass(frozen=True)
class MicroBatches:
    """A global batch's units, which are its rows or their parts, and this rank's micro-batches of them."""

    units: Sequence[Example]
    batches: list[Batch]


class Prefetcher:
    """Calls `pack(rows, budget)` ahead of time for the rows that it is told of, and at once for any others."""

    def __init__(self, pack: Callable[[Sequence[Example], TokenBudget], MicroBatches]) -> None:
        self._pack = pack
        self._pool: ThreadPoolExecutor | None = None
        # The present step's and the next one's.
        self._requests: deque[tuple[list[Example], TokenBudget, Future[MicroBatches]]] = deque(maxlen=2)

    @contextmanager
    def running(self, runtime: Runtime) -> Iterator[None]:
        with ThreadPoolExecutor(1, initializer=runtime.activate) as self._pool:
            yield

    def request(self, rows: Sequence[Example], budget: TokenBudget) -> None:
        assert self._pool is not None
        self._requests.append((list(rows), budget, self._pool.submit(self._pack, rows, budget)))

    def clear(self) -> None:
        """Forget what has been packed, since the memory plan has changed."""
        self._requests.clear()

    def get(self, rows: Sequence[Example], budget: TokenBudget) -> MicroBatches:
        for requested, requested_budget, future in self._requests:
            is_same = len(requested) == len(rows) and all(map(operator.is_, requested, rows))
            if is_same and requested_budget == budget:
                return future.result()
        return self._pack(rows, budget)
