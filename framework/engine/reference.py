"""The reference model's log-probabilities, which preference losses compare the trained model with."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from framework.core import Model, TrainingError, say
from framework.core.progress import ProgressBar
from framework.core.runtime import distributed
from framework.core.user_code import describe_code
from framework.data import Batch, Example
from framework.engine.engine import Engine
from framework.engine.loading import LoadedModel
from framework.engine.output_probe import take_probe
from framework.models import Fingerprint, ModelSource, PackedModel, ReferenceTable

# A pass over more rows than this is remembered by its key, so that a later start need not look up each row.
MAX_ROWS_CHECKED = 20_000


class CachedReference:
    """Scores rows once, before training, and keeps the results on disk. No second model stays in memory.

    Args:
        source: The reference model, or None for the trained model as it is before training.
        pack: Gives the model the head whose values for each label are stored.
        variant: What that head computes, if not log-probabilities. It becomes part of the table's name.

    Attributes:
        fingerprint: The hash of the model of `source`, once `fill` has loaded it.
        copy: The folder in which the next `fill` looks for a run's own copy of its scores.
    """

    def __init__(self, source: ModelSource | None, pack: Callable[[Model], PackedModel], variant: str = "") -> None:
        self.source = source
        self.pack = pack
        self.variant = variant
        self.fingerprint: Fingerprint | None = None
        self.copy: Path | None = None
        self._table: ReferenceTable | None = None

    @property
    def table(self) -> ReferenceTable:
        """The cache's files, which are known after the first `fill`."""
        assert self._table is not None, "call CachedReference.fill() first"
        return self._table

    def logprobs(self, batch: Batch) -> Tensor:
        """Return the reference's log-probability of each label of `batch`, of shape (labels,)."""
        return self.table.lookup(batch.sequences)

    def fill(self, engine: Engine, batches: Iterable[list[Example]], row_count: int, key: str = "") -> dict[str, Any]:
        """Score the rows that the table lacks, and return the log's `reference` line.

        Args:
            engine: The run's engine.
            batches: The global batches that will be looked up.
            row_count: About how many rows they hold.
            key: A cache key that stands for exactly these rows, if the caller has one.
        """
        model = None
        if self._table is None:
            model = self._load(engine)
            self.fingerprint = None if self.source is None else model.fingerprint
            rounding = engine.runtime.precision + model.variant
            self._table = ReferenceTable(self._identity(engine, model), rounding + self.variant)
        if self.copy is not None:
            self.table.prefer(self.copy)
            self.copy = None
        started = time.perf_counter()
        scored = 0
        is_remembered = bool(key) and row_count > MAX_ROWS_CHECKED and not self.table.has_copy
        rows = min(distributed.gather(self.table.filled(key) if is_remembered else 0))
        if rows:
            self.table.want(None)
        else:
            seen: set[int] = set()
            stores = self._stores_scores()
            with ProgressBar("reference", row_count) as bar, self.table.filling():
                for batch in batches:
                    if missing := self._missing(batch, seen, stores):
                        model = model or self._load(engine)
                        self._store(missing, engine.forward_with(model, missing), stores)
                    scored += len(missing)
                    bar.advance(len(batch))
                rows = len(seen)
                if is_remembered and stores:
                    self.table.mark_filled(key, rows)
            distributed.barrier()
            self.table.refresh()
        seconds = time.perf_counter() - started
        if model is not None:
            say(f"reference: {scored:,} rows scored and {rows - scored:,} found in the cache, in {seconds:.1f} s")
        return {"seconds": seconds, "cached": scored == 0, "rows": rows, "scored": scored}

    def _identity(self, engine: Engine, model: LoadedModel) -> str:
        """Return the model's hash. If the user's code builds it or runs in it, that code and its outputs count too."""
        assert model.fingerprint is not None
        setup = engine.setup
        builders = [self.source] if self.source is not None else [setup.source, setup.build_model]
        code = model.fingerprint.code | describe_code(*builders, self.pack)
        whole = model.fingerprint.whole
        if model.packed.vision is not None:
            whole = hashlib.sha256(f"{whole} {model.packed.vision.identity}".encode()).hexdigest()
        if not code and (self.source is not None or setup.is_as_configured):
            return whole
        parts = [whole, sorted(code.items()), take_probe(engine, model)]
        return distributed.gather(hashlib.sha256(json.dumps(parts).encode()).hexdigest())[0]

    def _load(self, engine: Engine) -> LoadedModel:
        if self.source is not None:
            return engine.setup.load_frozen(self.source, self.pack)
        if not engine.has_initial_weights:
            raise TrainingError("rows need reference scores, but the model has been trained. Build a new trainer.")
        return engine.load()

    def _missing(self, batch: list[Example], seen: set[int], stores: bool) -> list[Example]:
        """Return the rows of `batch` that are new to this pass and that any rank's table lacks."""
        # Two splits of one data set number and place their rows alike.
        keyed = {hash((row.row, row.place, *(one.content for one in row.sequences))): row for row in batch}
        new_rows = [row for key, row in keyed.items() if key not in seen]
        seen.update(keyed)
        if distributed.is_main():
            self.table.want(new_rows)
        # Machines have their own caches. A row that any of them lacks is scored by all together.
        lacking = zip(*distributed.gather([stores and not self.table.has(row) for row in new_rows]), strict=True)
        return [row for row, by_rank in zip(new_rows, lacking, strict=True) if any(by_rank)]

    def _store(self, rows: list[Example], logps: Tensor, stores: bool) -> None:
        distributed.run_on_all_ranks(lambda: self.table.store(Batch(rows), logps) if stores else None)

    def _stores_scores(self) -> bool:
        """Return whether this rank stores what is scored. The others of its machine that share its cache read that."""
        cache = distributed.rank() - distributed.local_rank(), str(self.table.path.resolve())
        is_first = distributed.gather(cache).index(cache) == distributed.rank()
        return is_first or not self.table.can_save
