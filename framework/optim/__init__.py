"""Optimizers and learning-rate schedules."""

from framework.config.optimizing import Warmup
from framework.optim.optimizers import OPTIMIZERS, build_optimizer
from framework.optim.schedules import LR_SCHEDULERS, Schedule, build_schedule

__all__ = ["LR_SCHEDULERS", "OPTIMIZERS", "Schedule", "Warmup", "build_optimizer", "build_schedule"]
