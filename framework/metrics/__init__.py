"""METRICS: figures that are gathered over a validation set."""

from framework.metrics.base import METRICS, Metric
from framework.metrics.likelihood import AverageLoss, Perplexity

__all__ = ["METRICS", "AverageLoss", "Metric", "Perplexity"]
