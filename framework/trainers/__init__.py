"""The training loop, its evaluation, and the named trainers in TRAINERS."""

from framework.export.from_checkpoint import export_checkpoint
from framework.trainers.builder import TRAINERS, build_trainer
from framework.trainers.named import (
    ClassificationTrainer,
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
    "ClassificationTrainer",
    "DistillTrainer",
    "DpoTrainer",
    "EmbeddingTrainer",
    "EpochBasedTrainer",
    "Gpt3Trainer",
    "GrpoTrainer",
    "KtoTrainer",
    "RerankerTrainer",
    "RewardTrainer",
    "SftTrainer",
    "build_trainer",
    "export_checkpoint",
]
