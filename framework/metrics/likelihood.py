"""Metrics on the likelihood of the rows' answers. A row's first answer is the target in SFT, and the chosen in DPO."""

import math
import sys
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from framework.data import Batch, Example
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


@METRICS.register_module(module_name="token-accuracy")
class TokenAccuracy(Metric):
    """Reports the share of the first answers' tokens that the model finds likeliest, given the tokens before them."""

    directions = MappingProxyType({"token_accuracy": "max"})
    needs_likeliest = True
    reads = "logps"

    def __init__(self) -> None:
        self.right = 0.0
        self.tokens = 0.0

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        by_row = outputs["is_likeliest"].cpu().split(list(map(sum, inputs.label_counts)))
        for row, is_right in zip(inputs.examples, by_row, strict=True):
            weights = row.weight * np.concatenate([sequence.label_weights for sequence in row.answers[0]])
            self.right += float(weights[is_right[: len(weights)].numpy()].sum())
            self.tokens += float(weights.sum())

    def evaluate(self) -> dict[str, float]:
        return {"token_accuracy": self.right / self.tokens} if self.tokens else {}


@METRICS.register_module(module_name="preference-accuracy")
class PreferenceAccuracy(Metric):
    """Reports the share of pairs whose chosen answer is likelier than the rejected one. It needs no reference model.

    Args:
        per_token: Whether the answers' mean log-probabilities are compared. Their sums favour the shorter answer.
    """

    directions = MappingProxyType({"preference_accuracy": "max"})
    reads = "logps"

    def __init__(self, per_token: bool = True) -> None:
        self.per_token = per_token
        self.right = 0.0
        self.rows = 0.0

    def suits(self, examples: Sequence[Example]) -> bool:
        return all(len(row.answers) == 2 for row in examples[:1])

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        logps = outputs["logps"] / outputs["lengths"] if self.per_token else outputs["logps"]
        for row, is_right in zip(inputs.examples, (logps[:, 0] > logps[:, 1]).tolist(), strict=True):
            self.right += row.weight * is_right
            self.rows += row.weight

    def evaluate(self) -> dict[str, float]:
        return {"preference_accuracy": self.right / self.rows}
