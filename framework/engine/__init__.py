"""Loads a model onto the devices, and runs passes and optimizer steps on it. It knows no objective."""

from framework.engine.engine import Engine, GenerationSettings, Workload
from framework.engine.loading import LoadedModel, LoadPlan, load_model
from framework.engine.reference import CachedReference, ReferenceScores
from framework.engine.step import Step

__all__ = [
    "CachedReference",
    "Engine",
    "GenerationSettings",
    "LoadPlan",
    "LoadedModel",
    "ReferenceScores",
    "Step",
    "Workload",
    "load_model",
]
