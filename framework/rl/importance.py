"""Compares vLLM's probabilities with the trained model's: weights for a small difference, and a stop for more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from framework.config import InProcessVllm, VllmEngine
from framework.core import StepNotTaken

_LEAST_MEAN_WEIGHT = 0.5
_ADVICE_FOR_A_SERVER = (
    "Start the server on the same model, without flags that change it, such as --hf-overrides or --kv-cache-dtype, "
    "and let no other run use it. If rounding is the cause, start it with --dtype float16 or float32"
)
_ADVICE_IN_PROCESS = (
    "If vLLM computes this model otherwise than transformers does, start anew with train.rollout.engine=local. If "
    "rounding is the cause, set train.rollout.engine.dtype to fp16 or fp32"
)


@dataclass(frozen=True)
class Comparison:
    """The importance weight of each token of some completions, and the metrics of the log."""

    weights: list[np.ndarray]
    metrics: dict[str, float]


def compare(log_ratios: Sequence[np.ndarray], settings: VllmEngine | InProcessVllm) -> Comparison:
    """Return the weights, given each completion's log-probabilities under the trained model minus vLLM's.

    Raises:
        StepNotTaken: vLLM runs another model, or the weights would take away most of the gradient.
    """
    difference = float(np.abs(np.concatenate(log_ratios)).mean())
    if not difference <= settings.max_logp_difference:  # It is NaN if vLLM has lost a weight.
        advice = _ADVICE_FOR_A_SERVER if isinstance(settings, VllmEngine) else _ADVICE_IN_PROCESS
        raise StepNotTaken(
            f"train.rollout.engine: vLLM's log-probabilities differ from the trained model's by {difference:.3g} nats "
            f"a token, which is above max_logp_difference ({settings.max_logp_difference:g}). {advice}, or raise "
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


def _importance_weights(log_ratios: np.ndarray, settings: VllmEngine | InProcessVllm) -> np.ndarray:
    if settings.importance_sampling == "none":
        return np.ones_like(log_ratios)
    level, _, treatment = settings.importance_sampling.partition("_")
    if level == "sequence":
        log_ratios = np.full_like(log_ratios, log_ratios.sum())
    ratios = np.exp(log_ratios.clip(max=50))
    cap = settings.importance_sampling_cap
    return np.where(ratios > cap, cap if treatment == "truncate" else 0.0, ratios)
