"""Espalier: post-train language models from one config."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Resolved on first use, so that `--help` does not wait for torch.
_PACKAGES = {
    "Config": "config",
    "Registry": "core",
    "UserError": "core",
    "build_from_cfg": "core",
    "LAYOUTS": "data",
    "LOSSES": "losses",
    "METRICS": "metrics",
    "LR_SCHEDULERS": "optim",
    "OPTIMIZERS": "optim",
    "MODELS": "models",
    "HOOKS": "hooks",
    "REWARDS": "rl",
    "TOOLS": "rl",
    "ENVIRONMENTS": "rl",
    "EnvironmentFault": "rl",
    "PARALLEL": "parallel",
    "build_parallel": "parallel",
    "PIPELINES": "pipelines",
    "pipeline": "pipelines",
    "TRAINERS": "trainers",
    "build_trainer": "trainers",
}
__all__ = list(_PACKAGES)


def __getattr__(name: str) -> Any:
    if name not in _PACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PACKAGES[name]}"), name)
