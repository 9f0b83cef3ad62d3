"""Registry, Config, errors and devices. Importing this package does not import torch."""

from framework.core.config import Config, ConfigDict
from framework.core.errors import ConfigError, DataError, TrainingError, UserError
from framework.core.registry import Registry, build_from_cfg

__all__ = [
    "Config",
    "ConfigDict",
    "ConfigError",
    "DataError",
    "Registry",
    "TrainingError",
    "UserError",
    "build_from_cfg",
]
