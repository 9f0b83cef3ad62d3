"""Runs models for inference, with ModelScope's task names and keys. The registry is `PIPELINES`."""

from framework.pipelines.base import PIPELINES, Pipeline
from framework.pipelines.builder import pipeline, register_with_modelscope
from framework.pipelines.classification import TextClassificationPipeline
from framework.pipelines.embedding import SentenceEmbeddingPipeline
from framework.pipelines.scoring import RewardPipeline, TextRankingPipeline
from framework.pipelines.text import ChatPipeline, TextGenerationPipeline

__all__ = [
    "PIPELINES",
    "ChatPipeline",
    "Pipeline",
    "RewardPipeline",
    "SentenceEmbeddingPipeline",
    "TextClassificationPipeline",
    "TextGenerationPipeline",
    "TextRankingPipeline",
    "pipeline",
    "register_with_modelscope",
]
