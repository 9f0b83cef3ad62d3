"""The reference pass, which scores a run's rows with the reference model before they are needed."""

import gc
import itertools
import json
from collections.abc import Iterable
from typing import Any

from framework.core.errors import TrainingError
from framework.data import Example, Sampler
from framework.engine import Engine
from framework.engine.live_reference import LiveReference
from framework.models import Fingerprint
from framework.objectives import Objective
from framework.trainers.evaluator import Evaluator


class ReferencePass:
    """Gives the objective its `reference`, and fills it. If the loss uses no reference model, it does nothing.

    Args:
        objective: The run's objective, with its data loaded.
        engine: The run's engine.
        is_cacheable: Whether the config and the data alone decide which sequences the run looks up.
    """

    def __init__(self, objective: Objective, engine: Engine, is_cacheable: bool) -> None:
        self.objective, self.is_cacheable = objective, is_cacheable
        self.engine, self.reference = engine, objective.cached_reference(engine)
        objective.reference = self.reference

    @property
    def separate_model(self) -> Fingerprint | None:
        """The fingerprint of `ref_model` or `teacher`, once that has been loaded, or None if there is neither."""
        if self.objective.other_model is not None:
            return self.objective.other_model
        return self.reference.fingerprint if self.reference and self.reference.source else None

    def score(self, batches: Iterable[list[Example]], row_count: int = 0, key: str = "") -> dict[str, Any] | None:
        """Score the rows of `batches` that the cache lacks. `CachedReference.fill` has the arguments and the result."""
        if self.reference is None:
            return None
        return self.reference.fill(
            ([self.objective.reference_row(row) for row in rows] for rows in batches), row_count, key
        )

    def score_run(self, sampler: Sampler, start: int, stop: int, evaluator: Evaluator) -> dict[str, Any] | None:
        """Score the rows of the steps from `start` to `stop`, and all validation rows."""
        objective = self.objective
        if objective.criterion.uses_reference and objective.samples_rows and objective.live_reference is None:
            if not self.engine.has_initial_weights:
                raise TrainingError(
                    "the reference is the model as it starts, which has been changed. Build a new trainer."
                )
            objective.live_reference = LiveReference(self.engine, objective.other_source("ref_model"))
            objective.other_model = objective.live_reference.fingerprint
        if self.reference is None:
            return None
        batches = itertools.chain(sampler.batches(start, stop), evaluator.batches())
        row_count = (stop - start) * sampler.batch_size + self.objective.data.val_row_count
        log_line = self.score(batches, row_count, self._cache_key(start, stop) if self.is_cacheable else "")
        if self.reference.source is not None:
            gc.collect()  # This frees the reference model before the trained one loads.
        return log_line

    def _cache_key(self, start: int, stop: int) -> str:
        """Return the cache key of this run's reference pass."""
        data, train = self.objective.data, self.objective.cfg.to_dict()["train"]
        contents = [data_set.fingerprint() for data_set in data.sets]
        order = [train[key] for key in ("type", "seed", "loss", "dataloader", "train_iters_per_epoch")]
        return json.dumps([contents, order, data.longest_allowed, start, stop])
