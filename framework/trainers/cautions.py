"""Warnings about settings that may not do what was meant, although the trained model is right all the same."""

from framework.config import Config
from framework.core import warn
from framework.objectives import Objective

_WARMUP = "train.lr_scheduler.options.warmup"


def warn_of_unlikely_settings(given: Config) -> None:
    """Warn of keys that probably mean something else, in a config that does not have its defaults yet."""
    ratio = given.safe_get(f"{_WARMUP}.warmup_ratio")
    if isinstance(ratio, float) and ratio > 0 and given.safe_get(f"{_WARMUP}.warmup_iters") is None:
        warn(
            f"{_WARMUP}.warmup_ratio: it is the factor on the learning rate at the first step, and not the share of "
            "the run that warms up. Set warmup_iters beside it, to a number of steps or to that share."
        )


def warn_before_training(objective: Objective) -> None:
    """Warn of metrics that were chosen and will not be measured."""
    if objective.data.val:
        return
    defaults = objective.criterion.default_metrics
    defaults = objective.defaults.metrics if defaults is None else defaults
    if chosen := [section.type for section in objective.cfg.evaluation.metrics if section.type not in defaults]:
        warn(
            f"evaluation.metrics: '{chosen[0]}' will not be measured, since there is no validation set. Set "
            "dataset.val or dataset.val_ratio."
        )
