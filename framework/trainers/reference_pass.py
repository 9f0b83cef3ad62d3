"""The reference pass, which scores a run's rows with the reference model before they are needed."""

import gc
import itertools
import json
from collections.abc import Iterable
from typing import Any

from framework.core.errors import ConfigError, TrainingError
from framework.data import Example, Sampler
from framework.engine import CachedReference, Engine
from framework.engine.live_reference import LiveReference
from framework.models import Fingerprint, ModelSource, model_source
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
        self.reference: CachedReference | None = None
        self.engine = engine
        if objective.criterion.uses_reference and not objective.samples_rows:
            self.reference = objective.reference = CachedReference(engine, self._separate_source())

    @property
    def separate_model(self) -> Fingerprint | None:
        """The fingerprint of `ref_model`, after a pass, or None if the config has no such section."""
        if self.objective.live_reference is not None:
            return self.objective.live_reference.fingerprint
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
            objective.live_reference = LiveReference(self.engine, self._separate_source())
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

    def _separate_source(self) -> ModelSource | None:
        if self.objective.cfg.ref_model is None:
            return None
        source, data = model_source(self.objective.cfg.ref_model, "ref_model"), self.objective.data
        vocabulary = source.load_tokenizer().get_vocab()
        for token, token_id in data.tokenizer.get_vocab().items():
            if vocabulary.get(token) != token_id:
                raise ConfigError(
                    f"ref_model.name_or_path: its tokenizer differs from the model's, as for the token {token!r}. "
                    "Use a reference with the same vocabulary."
                )
        data.check_model(source)
        return source
