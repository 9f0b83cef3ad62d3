"""PARALLEL: strategies that run a step's forward passes, backward passes and update."""

from framework.parallel.strategy import PARALLEL, LossFunction, Strategy, build_parallel

__all__ = ["PARALLEL", "LossFunction", "Strategy", "build_parallel"]
