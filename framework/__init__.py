"""Espalier: post-train language models from one config."""

import sys
from importlib import import_module
from typing import Any

from framework.compat.modules import MovedModuleFinder

__version__ = "0.1.0"

sys.meta_path.append(MovedModuleFinder())

# Resolved on first use, so that `--help` does not wait for torch.
_PACKAGES = {
    "Config": "core",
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
    "REWARDS": "rewards",
    "TOOLS": "rollouts",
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
