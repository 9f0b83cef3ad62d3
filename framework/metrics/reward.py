"""The metrics that report rewards."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from framework.data import Batch
from framework.metrics.base import METRICS, Metric


@METRICS.register_module(module_name="reward")
class MeanReward(Metric):
    """Reports the mean reward, each function's mean, and the completions' length.

    `outputs["rewards"]` maps each of those names to one value for each completion. A NaN is left out of the mean.
    """

    directions = MappingProxyType(
        {
            "reward": "max",
            "rewards/*": "max",
            "truncated_share": "min",
            "failed_tool_calls": "min",
            "completion_length": None,
            "tool_calls": None,
        }
    )
    reads = "rewards"

    def __init__(self) -> None:
        self.sums: dict[str, np.ndarray] = {}

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        for name, values in outputs["rewards"].items():
            self.sums[name] = self.sums.get(name, 0) + np.array([np.nansum(values), np.isfinite(values).sum()])

    def evaluate(self) -> dict[str, float]:
        return {name: float(total / count) for name, (total, count) in self.sums.items() if count}


class RewardOfAnswers(MeanReward):
    """Reports the mean that one reward function gives to the answers which evaluation has generated."""

    needs_text = True
    reads = "logps"

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        super().add({"rewards": {f"rewards/{self.name}": outputs["rewards"][self.name]}}, inputs)
