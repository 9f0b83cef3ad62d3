"""HOOKS: logging, evaluation and saving, and whatever else a user wants done between steps."""

from framework.hooks.base import HOOKS, Hook, Priority
from framework.hooks.checkpoint import CheckpointHook
from framework.hooks.evaluation import EvaluationHook
from framework.hooks.logger import LogHook, ProgressHook

__all__ = ["HOOKS", "CheckpointHook", "EvaluationHook", "Hook", "LogHook", "Priority", "ProgressHook"]
