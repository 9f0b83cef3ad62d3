"""The reference pass, which scores a run's rows with the reference model before they are needed."""

import gc
import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.config.frozen import as_json
from framework.core.files import writing
from framework.core.owned import staged_folder
from framework.core.runtime import distributed
from framework.data import Example
from framework.engine import CachedReference, Engine
from framework.models import Fingerprint
from framework.objectives import Objective
from framework.run.batches import RunBatches
from framework.run.layout import REFERENCE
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
        self, global_batches: RunBatches, start: int, stop: int, evaluator: Evaluator, saved_in: Path | None
    ) -> dict[str, Any] | None:
        """Score the rows of the steps from `start` to `stop`, and all validation rows, unless `saved_in` keeps them."""
        if self.objective.live_reference is not None:
            self.objective.live_reference.start(self.engine)
        if self.reference is None:
            return None
        batches = itertools.chain(global_batches.batches(start, stop), evaluator.batches())
        row_count = (stop - start) * global_batches.batch_size + self.objective.data.val_row_count
        self.reference.copy = saved_in and saved_in / REFERENCE
        has_key = self.is_cacheable and not global_batches.is_continued
        log_line = self.score(batches, row_count, self._cache_key(start, stop) if has_key else "")
        if self.reference.source is not None:
            gc.collect()  # This frees the reference model before the trained one loads.
        return log_line

    def keep_scores(self, work_dir: Path, is_new: bool) -> None:
        """Copy the scores that the run uses into its work folder, so that a resume gets the same bits."""
        if self.reference is None:
            return
        table = self.reference.table
        target = work_dir / REFERENCE

        def write() -> None:
            if is_new or not table.is_copied:
                with writing(target), staged_folder(target, work_dir, by_content=False) as stage:
                    table.keep(stage)

        distributed.run_on_main(write)

    def _cache_key(self, start: int, stop: int) -> str:
        """Return the cache key of this run's reference pass."""
        train = self.objective.cfg.train
        contents = [data_set.fingerprint() for data_set in self.objective.data.sets]
        order = as_json([train.type, train.seed, train.loss, train.dataloader, train.train_iters_per_epoch])
        return json.dumps([contents, order, self.objective.data.longest_allowed, start, stop])
