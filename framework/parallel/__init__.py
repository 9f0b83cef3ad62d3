"""The strategies in `PARALLEL`, which run a step's passes and update. No other code shards a model."""

from framework.parallel.ddp import DistributedDataParallel
from framework.parallel.fsdp import FullyShardedDataParallel
from framework.parallel.megatron.layout import ParallelLayout
from framework.parallel.megatron.strategy import Megatron
from framework.parallel.strategy import PARALLEL, LossFunction, Strategy, build_parallel
from framework.parallel.zero import DeepSpeed

__all__ = [
    "PARALLEL",
    "DeepSpeed",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "LossFunction",
    "Megatron",
    "ParallelLayout",
    "Strategy",
    "build_parallel",
]
