"""Hooks log, evaluate and save between steps. HOOKS holds those that a config can name."""

from framework.hooks.base import HOOKS, Hook, Priority
from framework.hooks.checkpoint import CheckpointHook
from framework.hooks.evaluation import EvaluationHook
from framework.hooks.logger import LogHook, ProgressHook
from framework.hooks.summary import SummaryHook
from framework.hooks.tensorboard import TensorboardHook
from framework.hooks.watchers import BestModelHook, EarlyStopHook

__all__ = [
    "HOOKS",
    "BestModelHook",
    "CheckpointHook",
    "EarlyStopHook",
    "EvaluationHook",
    "Hook",
    "LogHook",
    "Priority",
    "ProgressHook",
    "SummaryHook",
    "TensorboardHook",
]
