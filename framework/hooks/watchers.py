"""Hooks that act on whether an evaluation is the best so far."""

import math
from collections.abc import Collection
from typing import Any

from framework.config import Count, Name, NonNegative
from framework.config.checkpointing import Rule
from framework.core import ConfigError, say, suggest
from framework.hooks.base import HOOKS, Hook, Priority
from framework.hooks.periodic import PeriodicHook
from framework.hooks.trainer_protocol import Trainer
from framework.hooks.watched import Watched, describe_result


class MetricWatcher(Hook):
    """Follows one metric over the evaluations, and calls `act` after each.

    Attributes:
        best: The best value of `metric_key` so far.
        stale: The number of evaluations since then.
        watched: What the values are made from.
    """

    PRIORITY = Priority.VERY_LOW
    section = "train.hooks"
    acted_at = 0
    follows_scores = True
    watched: Watched

    def __init__(self, metric_key: Name, rule: Rule = "auto", min_delta: NonNegative = 0.0) -> None:
        self.metric_key = metric_key
        self.min_delta = min_delta
        self.rule = rule
        self.best: float | None = None
        self.stale = 0
        self._is_key_checked = False

    def after_init(self, trainer: Trainer) -> None:
        if not trainer.data.val:
            raise ConfigError(f"{self.section}: watching '{self.metric_key}' needs dataset.val or dataset.val_ratio.")
        self.watched = describe_result(trainer, self.metric_key)
        if self.rule == "auto":
            self.rule = self.watched.direction or "auto"

    def before_run(self, trainer: Trainer) -> None:
        # Only an evaluation shows the metrics' names, and a wrong key must not cost an epoch.
        if not self._is_key_checked and trainer.step < trainer.max_iters:
            self._require_key(trainer.metric_values or trainer.baseline_values or trainer.evaluate_baseline())
        if self.rule == "auto":
            raise ConfigError(
                f"{self.section}.rule: nothing says whether a higher or a lower '{self.metric_key}' is better. Set it "
                "to max or min. A metric of your own can say so in its `directions`."
            )

    def after_train_iter(self, trainer: Trainer) -> None:
        if not self.is_due(trainer):
            return
        self.acted_at = trainer.step
        value = self.latest_value(trainer)
        sign = 1 if self.rule == "max" else -1
        if math.isfinite(value) and (self.best is None or sign * (value - self.best) > self.min_delta):
            self.best = value
            self.stale = 0
        else:
            self.stale += 1
        self.act(trainer)

    def is_due(self, trainer: Trainer) -> bool:
        return trainer.evaluated_step == trainer.step

    def latest_value(self, trainer: Trainer) -> float:
        metrics = trainer.metric_values or {}
        self._require_key(metrics)
        return float(metrics[self.metric_key])

    def act(self, trainer: Trainer) -> None:
        """Do what follows from `best` and `stale`."""

    def _require_key(self, names: Collection[str]) -> None:
        if self.metric_key not in names:
            hint = suggest(self.metric_key, names)
            raise ConfigError(f"{self.section}.metric_key: evaluation gives no '{self.metric_key}'. {hint}")

    def state_dict(self) -> dict[str, Any]:
        basis = {"validation": self.watched.validation, "sources": self.watched.sources}
        return {"metric_key": self.metric_key, "rule": self.rule, **basis, "best": self.best, "stale": self.stale}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the best value so far, unless it was of another metric or of other rows."""
        if state_dict["metric_key"] != self.metric_key:
            return
        if self.rule == "auto":  # The run has begun with a rule.
            self.rule = state_dict["rule"]
        watched = self.watched
        validation = state_dict.get("validation") or watched.validation
        if any(validation.get(name) != fingerprint for name, fingerprint in watched.validation.items()):
            say(f"the validation rows have changed, so the search for the best {self.metric_key} starts anew")
        elif state_dict["rule"] != self.rule or not set(state_dict.get("sources", ())) <= set(watched.sources):
            say(f"the metric has changed, so the search for the best {self.metric_key} starts anew")
        else:
            self.best = state_dict["best"]
            self.stale = state_dict["stale"]
            # The run that saved this has checked it, and all that may give it is still there.
            self._is_key_checked = "sources" in state_dict and validation == watched.validation


class BestModelHook(MetricWatcher):
    """Exports the model to `output_best/` after each evaluation that is the best so far."""

    section = "train.checkpoint.best"

    def act(self, trainer: Trainer) -> None:
        if self.stale == 0:
            trainer.export(trainer.folder.output_best)
            trainer.log.write("best", step=trainer.step, metric_key=self.metric_key, value=self.best)
            say(f"the best {self.metric_key} so far: this model is in {trainer.folder.output_best}")


@HOOKS.register_module()
class EarlyStopHook(MetricWatcher):
    """Ends the run after `patience` evaluations in a row that did not beat the best by more than `min_delta`.

    With `interval` or `by_epoch`, only the evaluations that fall on that period count.
    """

    def __init__(
        self,
        metric_key: Name,
        rule: Rule = "auto",
        patience: Count = 3,
        min_delta: NonNegative = 0.0,
        check_finite: bool = False,
        interval: Count | None = None,
        by_epoch: bool | None = None,
    ) -> None:
        super().__init__(metric_key, rule, min_delta)
        self.patience = patience
        self.check_finite = check_finite
        self.period = None
        if interval is not None or by_epoch is not None:
            self.period = PeriodicHook(by_epoch is not False, interval or 1)

    def is_due(self, trainer: Trainer) -> bool:
        return super().is_due(trainer) and (self.period is None or self.period.is_due(trainer))

    def before_run(self, trainer: Trainer) -> None:
        super().before_run(trainer)
        self.act(trainer)  # A run that had stopped stays stopped.

    def act(self, trainer: Trainer) -> None:
        if self.check_finite and self.is_due(trainer) and not math.isfinite(self.latest_value(trainer)):
            self.stale = max(self.stale, self.patience)
        if self.stale >= self.patience and trainer.step < trainer.max_iters:
            say(f"stopping at step {trainer.step}: {self.metric_key} has not improved in {self.stale} evaluations.")
            trainer.stop()
