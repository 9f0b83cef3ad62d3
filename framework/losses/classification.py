"""The loss of classifiers, for one label or several."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.config import Fraction
from framework.losses.base import LOSSES, Loss, LossOutput, Totals


@dataclass(frozen=True)
class ClassScores:
    """A classifier's outputs, and what they should be.

    Attributes:
        logits: (rows, classes)
        targets: (rows, classes) 1 for each class of a row, and 0 for the others.
        is_multi_label: Whether a row has any number of classes, and not exactly one.
    """

    logits: Tensor
    targets: Tensor
    is_multi_label: bool

    @property
    def predictions(self) -> Tensor:
        """(rows, classes) Whether each class is the likeliest or, with several labels, likelier than not."""
        if self.is_multi_label:
            return self.logits > 0
        likeliest = self.logits.argmax(1, keepdim=True)
        return torch.zeros_like(self.logits, dtype=torch.bool).scatter_(1, likeliest, True)


class ClassLoss(Loss):
    """The base of the losses of classifiers, which are given `ClassScores`."""


@LOSSES.register_module(module_name="classification")
class ClassEntropy(ClassLoss):
    """Computes the cross-entropy over the classes or, with several labels, the mean of each class's binary one.

    Args:
        label_smoothing: The share of each target that is spread evenly over all outcomes.
    """

    def __init__(self, label_smoothing: Fraction = 0.0) -> None:
        self.smoothing = label_smoothing

    def __call__(self, scores: ClassScores, totals: Totals) -> LossOutput:
        if scores.is_multi_label:
            targets = scores.targets * (1 - self.smoothing) + self.smoothing / 2
            losses = F.binary_cross_entropy_with_logits(scores.logits, targets, reduction="none").mean(1)
        else:
            losses = F.cross_entropy(scores.logits, scores.targets, reduction="none", label_smoothing=self.smoothing)
        is_right = (scores.predictions == scores.targets.bool()).all(1)
        return LossOutput(losses.sum() / totals.rows, {"accuracy": is_right.sum() / totals.rows})
