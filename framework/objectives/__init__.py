"""A file for each objective: what its rows become, what its loss is given, and what its evaluation reports."""

from framework.objectives.base import Defaults, Objective
from framework.objectives.classification import ClassificationObjective
from framework.objectives.distill import DistillObjective
from framework.objectives.dpo import DpoObjective
from framework.objectives.embedding import EmbeddingObjective
from framework.objectives.grpo import GrpoObjective
from framework.objectives.kto import KtoObjective
from framework.objectives.reranker import RerankerObjective
from framework.objectives.reward import RewardObjective
from framework.objectives.sft import Gpt3Objective, SftObjective

__all__ = [
    "ClassificationObjective",
    "Defaults",
    "DistillObjective",
    "DpoObjective",
    "EmbeddingObjective",
    "Gpt3Objective",
    "GrpoObjective",
    "KtoObjective",
    "Objective",
    "RerankerObjective",
    "RewardObjective",
    "SftObjective",
]
