"""Losses turn the log-probabilities of labels, or the embeddings of texts, into the number that is minimised."""

from framework.losses.base import LOSSES, AnswerScores, Loss, LossOutput, Totals
from framework.losses.classification import ClassLoss, ClassScores
from framework.losses.distillation import Jsd
from framework.losses.dpo import MarginLoss, Sigmoid
from framework.losses.embedding import EmbeddingLoss, InfoNce, PairedLoss
from framework.losses.likelihood import CrossEntropy, LikelihoodLoss
from framework.losses.policy import PolicyLoss, PolicyScores, PolicyTotals
from framework.losses.preference import Pairs, PreferenceLoss
from framework.losses.ranking import RankingLoss, RankingScores, RewardLoss, RewardScores
from framework.losses.section import build_loss, check_loss
from framework.losses.unpaired import UnpairedLoss, UnpairedTotals

__all__ = [
    "LOSSES",
    "AnswerScores",
    "ClassLoss",
    "ClassScores",
    "CrossEntropy",
    "EmbeddingLoss",
    "InfoNce",
    "Jsd",
    "LikelihoodLoss",
    "Loss",
    "LossOutput",
    "MarginLoss",
    "PairedLoss",
    "Pairs",
    "PolicyLoss",
    "PolicyScores",
    "PolicyTotals",
    "PreferenceLoss",
    "RankingLoss",
    "RankingScores",
    "RewardLoss",
    "RewardScores",
    "Sigmoid",
    "Totals",
    "UnpairedLoss",
    "UnpairedTotals",
    "build_loss",
    "check_loss",
]
