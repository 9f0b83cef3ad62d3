"""TRAINERS: the loop and the named trainers."""

from framework.trainers.builder import TRAINERS, build_trainer
from framework.trainers.dpo import DpoTrainer
from framework.trainers.loop import EpochBasedTrainer
from framework.trainers.sft import SftTrainer

__all__ = ["TRAINERS", "DpoTrainer", "EpochBasedTrainer", "SftTrainer", "build_trainer"]
