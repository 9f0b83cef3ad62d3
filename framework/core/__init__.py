"""Errors, registries, files, hubs and devices. Importing this package does not import torch."""

from framework.core.errors import ConfigError, DataError, TrainingError, UserError
from framework.core.registry import Registry, build_from_cfg

__all__ = ["ConfigError", "DataError", "Registry", "TrainingError", "UserError", "build_from_cfg"]
