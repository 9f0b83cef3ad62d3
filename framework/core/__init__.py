"""Errors, registries, files, hubs and devices. The names that most other files need are here, and import no torch."""

from framework.core.capabilities import Capability, declares, has_capability
from framework.core.console import printable, say, warn
from framework.core.errors import (
    ConfigError,
    DataError,
    Interrupted,
    StepNotTaken,
    TrainingError,
    UserError,
    bullets,
    first_line,
    install_advice,
    missing_extra,
    suggest,
)
from framework.core.library_types import BaseModel, Model, ModelConfig, Tokenizer
from framework.core.precision import Precision
from framework.core.registry import Registry, build_from_cfg

__all__ = [
    "BaseModel",
    "Capability",
    "ConfigError",
    "DataError",
    "Interrupted",
    "Model",
    "ModelConfig",
    "Precision",
    "Registry",
    "StepNotTaken",
    "Tokenizer",
    "TrainingError",
    "UserError",
    "build_from_cfg",
    "bullets",
    "declares",
    "first_line",
    "has_capability",
    "install_advice",
    "missing_extra",
    "printable",
    "say",
    "suggest",
    "warn",
]
