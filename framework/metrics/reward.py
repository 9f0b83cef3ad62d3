"""The metric of online RL."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from framework.metrics.base import METRICS, Metric


@METRICS.register_module(module_name="reward")
class MeanReward(Metric):
    """Reports the mean reward, each function's mean, and the completions' length."""

    reads = "rewards"

    def __init__(self) -> None:
        self.sums: dict[str, np.ndarray] = {}

    def add(self, outputs: Mapping[str, Any], inputs: Any) -> None:
        """`outputs["rewards"]` has a value for each completion, by name. NaN stands for none."""
        for name, values in outputs["rewards"].items():
            self.sums[name] = self.sums.get(name, 0) + np.array([np.nansum(values), np.isfinite(values).sum()])

    def merge(self, other: Self) -> None:
        for name, sums in other.sums.items():
            self.sums[name] = self.sums.get(name, 0) + sums

    def evaluate(self) -> dict[str, float]:
        return {name: float(total / count) for name, (total, count) in self.sums.items() if count}
