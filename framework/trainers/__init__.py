"""The training loop, its evaluator, checkpointer and exporter, and the named trainers in TRAINERS."""

from framework.compat import add_released_names
from framework.trainers.builder import TRAINERS, build_trainer
from framework.trainers.checkpoint_export import export_checkpoint
from framework.trainers.checkpointer import Checkpointer
from framework.trainers.evaluator import Evaluator
from framework.trainers.named import DpoTrainer, EmbeddingTrainer, Gpt3Trainer, GrpoTrainer, KtoTrainer, SftTrainer
from framework.trainers.trainer import EpochBasedTrainer

__all__ = [
    "TRAINERS",
    "Checkpointer",
    "DpoTrainer",
    "EmbeddingTrainer",
    "EpochBasedTrainer",
    "Evaluator",
    "Gpt3Trainer",
    "GrpoTrainer",
    "KtoTrainer",
    "SftTrainer",
    "build_trainer",
    "export_checkpoint",
]

add_released_names(__name__)
