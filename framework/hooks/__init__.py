"""Hooks log, evaluate and save between steps. HOOKS holds those that a config can name."""

from framework.hooks.base import HOOKS, Hook, Priority
from framework.hooks.display import Display
from framework.hooks.trainer_protocol import Trainer
from framework.hooks.watchers import EarlyStopHook

__all__ = ["HOOKS", "Display", "EarlyStopHook", "Hook", "Priority", "Trainer"]
