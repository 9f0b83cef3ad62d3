"""The training loop, its evaluator, checkpointer and exporter, and the named trainers in TRAINERS."""

from framework.compat import add_released_names
from framework.trainers.builder import TRAINERS, build_trainer
from framework.trainers.checkpoint_export import export_checkpoint
from framework.trainers.checkpointer import Checkpointer
from framework.trainers.evaluator import Evaluator
from framework.trainers.named import (
    DistillTrainer,
    DpoTrainer,
    EmbeddingTrainer,
    Gpt3Trainer,
    GrpoTrainer,
    KtoTrainer,
    RerankerTrainer,
    RewardTrainer,
    SftTrainer,
)
from framework.trainers.trainer import EpochBasedTrainer

__all__ = [
    "TRAINERS",
    "Checkpointer",
    "DistillTrainer",
    "DpoTrainer",
    "EmbeddingTrainer",
    "EpochBasedTrainer",
    "Evaluator",
    "Gpt3Trainer",
    "GrpoTrainer",
    "KtoTrainer",
    "RerankerTrainer",
    "RewardTrainer",
    "SftTrainer",
    "build_trainer",
    "export_checkpoint",
]

add_released_names(__name__)
