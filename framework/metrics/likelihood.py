"""Metrics on the likelihood of each row's first answer, which is the target in SFT and the chosen answer in DPO."""

import math
import sys
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from framework.data import Batch
from framework.metrics.base import METRICS, Metric


@METRICS.register_module(module_name="loss-metric")
class AverageLoss(Metric):
    """Reports the negative log-likelihood per token of the rows' first answers."""

    directions = MappingProxyType({"avg_loss": "min"})
    reads = "logps"

    def __init__(self) -> None:
        self.total = 0.0
        self.tokens = 0.0

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        logps = outputs["logps"][:, 0]
        lengths = outputs["lengths"][:, 0]
        weights = [example.weight for example in inputs.examples]
        if any(weight != 1 for weight in weights):
            logps = logps * logps.new_tensor(weights)
            lengths = lengths * logps.new_tensor(weights)
        self.total -= float(logps.sum())
        self.tokens += float(lengths.sum())

    def evaluate(self) -> dict[str, float]:
        return {"avg_loss": self.total / self.tokens}


@METRICS.register_module(module_name="ppl")
class Perplexity(AverageLoss):
    """Reports the exponential of the negative log-likelihood per token of the rows' first answers."""

    directions = MappingProxyType({"ppl": "min"})

    def evaluate(self) -> dict[str, float]:
        # The cap keeps `exp` from raising OverflowError for a model that has diverged.
        nll = min(self.total / self.tokens, math.log(sys.float_info.max))
        return {"ppl": math.exp(nll)}


@METRICS.register_module(module_name="divergence")
class MeanDivergence(AverageLoss):
    """Reports as `loss` the divergence from the teacher per token."""

    directions = MappingProxyType({"loss": "min"})
    reads = "divergences"

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        super().add({"logps": -outputs["divergences"], "lengths": outputs["lengths"]}, inputs)

    def evaluate(self) -> dict[str, float]:
        return {"loss": self.total / self.tokens}
