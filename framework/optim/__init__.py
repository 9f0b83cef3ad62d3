"""Optimizers and learning-rate schedules."""

from framework.optim.optimizers import OPTIMIZERS, build_optimizer
from framework.optim.schedules import LR_SCHEDULERS, Schedule, build_schedule

__all__ = ["LR_SCHEDULERS", "OPTIMIZERS", "Schedule", "build_optimizer", "build_schedule"]
