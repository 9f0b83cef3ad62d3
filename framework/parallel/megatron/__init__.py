"""Tensor, sequence, pipeline and context parallelism over stock transformers layers, on megatron-core's groups."""

from framework.parallel.megatron.layout import ParallelLayout
from framework.parallel.megatron.strategy import Megatron

__all__ = ["Megatron", "ParallelLayout"]
