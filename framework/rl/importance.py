"""Compares a server's probabilities with the trained model's: weights for a small difference, and a stop for more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from framework.config import VllmEngine
from framework.core import StepNotTaken

_LEAST_MEAN_WEIGHT = 0.5


@dataclass(frozen=True)
class Comparison:
    """The importance weight of each token of some completions, and the metrics of the log."""

    weights: list[np.ndarray]
    metrics: dict[str, float]


def compare(log_ratios: Sequence[np.ndarray], settings: VllmEngine) -> Comparison:
    """Return the weights, given each completion's log-probabilities under the trained model minus the server's.

    Raises:
        StepNotTaken: The server runs another model, or the weights would take away most of the gradient.
    """
    difference = float(np.abs(np.concatenate(log_ratios)).mean())
    if difference > settings.max_logp_difference:
        raise StepNotTaken(
            f"train.rollout.engine: the server's log-probabilities differ from the trained model's by {difference:.3g} "
            f"nats a token, which is above max_logp_difference ({settings.max_logp_difference:g}). Start it on the "
            "same model, without flags that change it, such as --hf-overrides or --kv-cache-dtype, and let no other "
            "run use it. If rounding is the cause, start it with --dtype float16 or float32, or raise "
            "train.rollout.engine.max_logp_difference. No step is lost."
        )
    weights = [_importance_weights(one, settings) for one in log_ratios]
    mean_weight = float(np.concatenate(weights).mean())
    if mean_weight < _LEAST_MEAN_WEIGHT:
        raise StepNotTaken(
            f"train.rollout.engine.importance_sampling: the mean weight under {settings.importance_sampling} is "
            f"{mean_weight:.2g}, so little would be learnt. Set it to token_truncate, whose weights do not shrink with "
            "a completion's length, and importance_sampling_cap to 3. No step is lost."
        )
    return Comparison(weights, {"engine_logp_difference": difference, "importance_weight": mean_weight})


def _importance_weights(log_ratios: np.ndarray, settings: VllmEngine) -> np.ndarray:
    if settings.importance_sampling == "none":
        return np.ones_like(log_ratios)
    level, _, treatment = settings.importance_sampling.partition("_")
    if level == "sequence":
        log_ratios = np.full_like(log_ratios, log_ratios.sum())
    ratios = np.exp(log_ratios.clip(max=50))
    cap = settings.importance_sampling_cap
    return np.where(ratios > cap, cap if treatment == "truncate" else 0.0, ratios)
