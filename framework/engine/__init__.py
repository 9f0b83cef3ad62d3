"""Loads a model onto the devices, and runs passes and optimizer steps on it. It knows no objective."""

from framework.engine.engine import Engine, GenerationSettings
from framework.engine.step import Step
from framework.generation.drawing import Sampling
from framework.generation.sampler import Request, Sample

__all__ = ["Engine", "GenerationSettings", "Request", "Sample", "Sampling", "Step"]
