"""Metrics that judge each row's prediction as right or wrong: a generated answer, or a classifier's classes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from framework.data import Batch, Example
from framework.data.targets import ClassLabels
from framework.metrics.base import METRICS, Metric


def answered_rows(batch: Batch) -> list[Example]:
    """Return the rows for which evaluation predicts something, in the order of `preds`."""
    return [row for row in batch.examples if row.has_gold_answer or isinstance(row.targets, ClassLabels)]


def _targets(outputs: Mapping[str, Any], inputs: Batch) -> Sequence[Any]:
    return outputs["tgts"] if "tgts" in outputs else inputs["tgts"]


@METRICS.register_module(module_name="exact-match")
class ExactMatch(Metric):
    """Reports the share of generated answers that are their target, apart from any whitespace around them.

    Args:
        ignore_case: Whether capitals count as small letters.
    """

    directions = MappingProxyType({"exact_match": "max"})
    needs_text = True
    reads = "logps"

    def __init__(self, ignore_case: bool = False) -> None:
        self.ignore_case = ignore_case
        self.right = 0.0
        self.rows = 0.0

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        for row, *texts in zip(answered_rows(inputs), outputs["preds"], _targets(outputs, inputs), strict=True):
            prediction, target = (text.strip().casefold() if self.ignore_case else text.strip() for text in texts)
            self.right += row.weight * (prediction == target)
            self.rows += row.weight

    def evaluate(self) -> dict[str, float]:
        return {"exact_match": self.right / self.rows} if self.rows else {}


@METRICS.register_module(module_name="classification")
class Classification(Metric):
    """Reports accuracy, precision, recall and F1 as scikit-learn does. A language model's answer counts as a class."""

    directions = MappingProxyType(dict.fromkeys(("accuracy", "*_f1", "macro_precision", "macro_recall"), "max"))
    needs_text = True

    def __init__(self) -> None:
        self.right = 0.0
        self.rows = 0.0
        self.hits: Counter[str] = Counter()
        self.predicted: Counter[str] = Counter()
        self.actual: Counter[str] = Counter()
        self.class_count = 0

    def suits(self, examples: Sequence[Example]) -> bool:
        return any(row.has_gold_answer or isinstance(row.targets, ClassLabels) for row in examples)

    def add(self, outputs: Mapping[str, Any], inputs: Batch) -> None:
        for row, *sides in zip(answered_rows(inputs), outputs["preds"], _targets(outputs, inputs), strict=True):
            predicted, actual = (set(side) if isinstance(side, list) else {side} for side in sides)
            if isinstance(sides[1], list) and "logits" in outputs:  # Then every class counts, even one that no row has.
                self.class_count = outputs["logits"].shape[1]
            self.right += row.weight * (predicted == actual)
            self.rows += row.weight
            for counts, names in ((self.hits, predicted & actual), (self.predicted, predicted), (self.actual, actual)):
                counts.update(dict.fromkeys(names, row.weight))

    def evaluate(self) -> dict[str, float]:
        if not self.rows:
            return {}
        names = sorted(self.predicted.keys() | self.actual.keys())
        hits, predicted, actual = (
            np.array([counts[name] for name in names], float) for counts in (self.hits, self.predicted, self.actual)
        )
        f1 = _ratio(2 * hits, predicted + actual)
        count = max(self.class_count, len(names))
        results = {
            "accuracy": self.right / self.rows,
            "macro_f1": f1.sum() / count,
            "micro_f1": _ratio(2 * hits.sum(), predicted.sum() + actual.sum()),
            "weighted_f1": _ratio((f1 * actual).sum(), actual.sum()),
            "macro_precision": _ratio(hits, predicted).sum() / count,
            "macro_recall": _ratio(hits, actual).sum() / count,
        }
        return {name: float(value) for name, value in results.items()}


def _ratio(part: Any, whole: Any) -> Any:
    """Divide, and give 0 where there is nothing to divide by."""
    return part / np.where(whole > 0, whole, 1)
