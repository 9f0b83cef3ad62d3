"""The reference pass, which scores a run's rows with the reference model before they are needed."""

import gc
import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from framework.config.frozen import as_json
from framework.data import Example, GlobalBatches
from framework.engine import CachedReference, Engine
from framework.models import Fingerprint
from framework.objectives import Objective
from framework.trainers.evaluator import Evaluator


@dataclass(frozen=True)
class ReferencePass:
    """Fills the objective's `reference`, or starts its `live_reference`. Without either, it does nothing.

    Attributes:
        objective: The run's objective, with its data loaded.
        reference: The objective's `reference`. Making it checks `ref_model`, before the run touches any file.
        engine: The run's engine.
        is_cacheable: Whether the config and the data alone decide which sequences the run looks up.
    """

    objective: Objective
    reference: CachedReference | None
    engine: Engine
    is_cacheable: bool

    @property
    def separate_model(self) -> Fingerprint | None:
        """The fingerprint of `ref_model` or `teacher`, once that has been loaded, or None if there is neither."""
        if self.reference is not None:
            return self.reference.fingerprint
        return next((one.fingerprint for one in self.engine.workload.companions if one.fingerprint), None)

    def score(self, batches: Iterable[list[Example]], row_count: int = 0, key: str = "") -> dict[str, Any] | None:
        """Score the rows of `batches` that the cache lacks. `CachedReference.fill` has the arguments and the result."""
        if self.reference is None:
            return None
        reference_rows = ([self.objective.reference_row(row) for row in rows] for rows in batches)
        return self.reference.fill(self.engine, reference_rows, row_count, key)

    def score_run(
        self, global_batches: GlobalBatches, start: int, stop: int, evaluator: Evaluator
    ) -> dict[str, Any] | None:
        """Score the rows of the steps from `start` to `stop`, and all validation rows."""
        if self.objective.live_reference is not None:
            self.objective.live_reference.start(self.engine)
        if self.reference is None:
            return None
        batches = itertools.chain(global_batches.batches(start, stop), evaluator.batches())
        row_count = (stop - start) * global_batches.batch_size + self.objective.data.val_row_count
        log_line = self.score(batches, row_count, self._cache_key(start, stop) if self.is_cacheable else "")
        if self.reference.source is not None:
            gc.collect()  # This frees the reference model before the trained one loads.
        return log_line

    def _cache_key(self, start: int, stop: int) -> str:
        """Return the cache key of this run's reference pass."""
        train = self.objective.cfg.train
        contents = [data_set.fingerprint() for data_set in self.objective.data.sets]
        order = as_json([train.type, train.seed, train.loss, train.dataloader, train.train_iters_per_epoch])
        return json.dumps([contents, order, self.objective.data.longest_allowed, start, stop])
