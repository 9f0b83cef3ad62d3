"""Metrics accumulate the model's outputs over a validation set, and reduce them to named numbers."""

from framework.metrics.base import METRICS, Metric
from framework.metrics.embedding import AtSizes, Contrast, Correlation, Retrieval
from framework.metrics.likelihood import AverageLoss, Perplexity
from framework.metrics.ranking import Ranking
from framework.metrics.reward import MeanReward
from framework.metrics.text import TextGeneration

__all__ = [
    "METRICS",
    "AtSizes",
    "AverageLoss",
    "Contrast",
    "Correlation",
    "MeanReward",
    "Metric",
    "Perplexity",
    "Ranking",
    "Retrieval",
    "TextGeneration",
]
