"""Loads a model onto the devices, and runs passes and optimizer steps on it. It knows no objective."""

from framework.engine.engine import Engine, GenerationSettings
from framework.engine.live_reference import LiveReference
from framework.engine.model_setup import ModelSetup
from framework.engine.reference import CachedReference
from framework.engine.step import Step
from framework.engine.workload import Companion, Workload
from framework.generation.drawing import Sampling
from framework.generation.feed import Feed, Request, Sample

__all__ = [
    "CachedReference",
    "Companion",
    "Engine",
    "Feed",
    "GenerationSettings",
    "LiveReference",
    "ModelSetup",
    "Request",
    "Sample",
    "Sampling",
    "Step",
    "Workload",
]
