"""Metrics accumulate the model's outputs over a validation set, and reduce them to named numbers."""

from framework.metrics.answers import Classification, ExactMatch
from framework.metrics.base import METRICS, Metric
from framework.metrics.embedding import AtSizes, Contrast, Correlation, Retrieval
from framework.metrics.likelihood import AverageLoss, Perplexity, PreferenceAccuracy, TokenAccuracy
from framework.metrics.ranking import Ranking
from framework.metrics.reward import MeanReward
from framework.metrics.text import TextGeneration
from framework.metrics.tool_calls import ToolCalls

__all__ = [
    "METRICS",
    "AtSizes",
    "AverageLoss",
    "Classification",
    "Contrast",
    "Correlation",
    "ExactMatch",
    "MeanReward",
    "Metric",
    "Perplexity",
    "PreferenceAccuracy",
    "Ranking",
    "Retrieval",
    "TextGeneration",
    "TokenAccuracy",
    "ToolCalls",
]
