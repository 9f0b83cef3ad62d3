"""Spreads batches of rows over the machine's cores. Rendering a template is Python code, so threads would not help."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from framework.core import TrainingError

Item = TypeVar("Item")
Result = TypeVar("Result")

# One process reads the rows, and cannot keep more workers busy than this.
MAX_WORKERS = 16
_MIN_BATCHES = 4
_work: Callable[[Any], Any]


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item], in_parallel: bool) -> Iterator[Result]:
    """Yield `function(item)` for each item. Only a few items are read ahead.

    Workers are forked, since a new process would take seconds to import and load the tokenizer. That is safe on Linux
    only, and a process that is itself a daemon may have none.
    """
    items = iter(items)
    can_fork = in_parallel and sys.platform == "linux" and not multiprocessing.current_process().daemon
    count = min(MAX_WORKERS, len(os.sched_getaffinity(0))) if can_fork else 1
    first = list(itertools.islice(items, max(_MIN_BATCHES, count))) if count > 1 else []
    if len(first) < _MIN_BATCHES:
        yield from map(function, itertools.chain(first, items))
        return
    count = min(count, len(first))
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (function,))
    try:
        # The first call forks. Python warns of the parent's threads, whose locks the workers never take.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pending: deque[Future[Result]] = deque(pool.submit(_call, item) for item in first)
        del first
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise TrainingError("a process that tokenizes rows has died, probably for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Item], Result]) -> None:
    global _work
    _work = function
    gc.freeze()  # Or each collection would walk, and so copy, all that the parent has imported.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the pool.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    # A worker shares its parent's lock on the cache, so it must not outlive a parent that is killed.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(item: object) -> Any:
    return _work(item)
