"""LOSSES: tensor maths from the log-probabilities of labels to a number."""

from framework.losses.base import LOSSES, AnswerScores, Loss, LossOutput, Totals
from framework.losses.likelihood import CrossEntropy, LikelihoodLoss
from framework.losses.preference import PreferenceLoss, Sigmoid

__all__ = [
    "LOSSES",
    "AnswerScores",
    "CrossEntropy",
    "LikelihoodLoss",
    "Loss",
    "LossOutput",
    "PreferenceLoss",
    "Sigmoid",
    "Totals",
]
