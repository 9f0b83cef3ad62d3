"""The reference pass: fills the table with the rows that a run will use and that no earlier run has scored."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from framework.core.console import say
from framework.core.progress import ProgressBar
from framework.core.runtime import distributed
from framework.data import Batch, Example
from framework.models import Fingerprint, ReferenceTable
from framework.parallel import Strategy

# A pass over more rows than this is remembered as a whole, so that a later start need not look each one up.
MAX_ROWS_CHECKED = 20_000


class Reference:
    """`load` gives the reference model and its fingerprint. It is called for a pass only, and its model not kept."""

    table: ReferenceTable
    identity: Fingerprint

    def __init__(self, load: Callable[[], tuple[Strategy, Fingerprint]], max_tokens: Callable[[], int]) -> None:
        self.load, self.max_tokens = load, max_tokens

    def fill(self, batches: Iterable[list[Example]], visits: int = 0, name: str = "") -> dict[str, Any]:
        """Score what is missing, and return the figures of the log's `reference` line.

        `visits` is about how many rows `batches` hold. `name` stands for just these rows, if the caller has one.
        """
        strategy = None
        if not hasattr(self, "table"):
            strategy, self.identity = self.load()
            self.table = ReferenceTable(self.identity.whole, strategy.packed.runtime.precision)
        started, scored = time.perf_counter(), 0
        seen: set[int] = set()
        known = self.table.filled(name) if name and visits > MAX_ROWS_CHECKED else 0
        if not (rows := min(distributed.gather(known))):
            with ProgressBar("reference", visits) as bar:
                for batch in batches:
                    if missing := self._missing(batch, seen):
                        strategy = strategy or self.load()[0]
                        self._score(strategy, missing)
                    scored += len(missing)
                    bar.advance(len(batch))
            rows = len(seen)
            if name and visits > MAX_ROWS_CHECKED:
                self.table.mark_filled(name, rows)
        seconds = time.perf_counter() - started
        if strategy is not None:
            say(f"reference: {scored:,} rows scored and {rows - scored:,} found in the cache, in {seconds:.1f} s")
        return {"seconds": seconds, "cached": scored == 0, "rows": rows, "scored": scored}

    def lookup(self, batch: Batch) -> Tensor:
        return self.table.lookup(batch.sequences)

    def _missing(self, batch: list[Example], seen: set[int]) -> list[Example]:
        new = {key: row for row in batch if (key := hash((row.row, row.place))) not in seen}
        seen.update(new)
        # Machines have their own caches. A row that any of them lacks is scored by all together.
        lacks = zip(*distributed.gather([not self.table.has(row) for row in new.values()]), strict=True)
        return [row for row, ranks in zip(new.values(), lacks, strict=True) if any(ranks)]

    def _score(self, strategy: Strategy, rows: list[Example]) -> None:
        # These are the micro-batches that training will use, so that both passes round alike.
        logps = strategy.eval().collect(rows, strategy.cut(rows, self.max_tokens()))
        if distributed.local_rank() == 0:
            self.table.store(Batch(rows), logps)
        distributed.barrier()
        if distributed.local_rank() and not all(map(self.table.has, rows)):  # It has a cache of its own.
            self.table.store(Batch(rows), logps)
