"""The config: reading it, its schema, and checking it. Nothing here imports torch."""

from framework.config.checker import (
    Checker,
    Count,
    Fraction,
    Name,
    Natural,
    NonNegative,
    Positive,
    Share,
    parameter_names,
)
from framework.config.fields import Auto
from framework.config.lora import Lora
from framework.config.mapping import Config, parse_overrides
from framework.config.optimizing import GradClip, OptimizerSection
from framework.config.rollout import InProcessVllm, Rollout, VllmEngine
from framework.config.schema import MODEL_ROLES, Export, RunConfig
from framework.core.secret import Secret

__all__ = [
    "MODEL_ROLES",
    "Auto",
    "Checker",
    "Config",
    "Count",
    "Export",
    "Fraction",
    "GradClip",
    "InProcessVllm",
    "Lora",
    "Name",
    "Natural",
    "NonNegative",
    "OptimizerSection",
    "Positive",
    "Rollout",
    "RunConfig",
    "Secret",
    "Share",
    "VllmEngine",
    "parameter_names",
    "parse_overrides",
]
