"""Sets up megatron-core's process groups."""

import functools
import math
import warnings
from dataclasses import dataclass

from torch.distributed import ProcessGroup

from framework.core.runtime import distributed


@dataclass(frozen=True)
class Groups:
    """The process groups that this rank belongs to, one for each kind of parallelism.

    Attributes:
        data_and_context: The ranks that hold the same weights as this one.
        model: The tensor- and pipeline-parallel ranks, which hold one full model between them.
        embedding: The ranks of the first and the last pipeline stage, which both hold tied embeddings.
    """

    tensor: ProcessGroup
    pipeline: ProcessGroup
    context: ProcessGroup
    data: ProcessGroup
    data_and_context: ProcessGroup
    model: ProcessGroup
    embedding: ProcessGroup


@functools.cache
def megatron_groups(tensor: int, pipeline: int, context: int) -> Groups:
    """Create the groups for these sizes. The ranks that are left over become data-parallel replicas."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that Transformer Engine and Apex are missing. Neither is used.
        from megatron.core import parallel_state as mpu

    if mpu.model_parallel_is_initialized():
        mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        context_parallel_size=context,
        distributed_timeout_minutes=math.ceil(distributed.collective_timeout().total_seconds() / 60),
        create_gloo_process_groups=False,
    )
    return Groups(
        tensor=mpu.get_tensor_model_parallel_group(),
        pipeline=mpu.get_pipeline_model_parallel_group(),
        context=mpu.get_context_parallel_group(),
        data=mpu.get_data_parallel_group(),
        data_and_context=mpu.get_data_parallel_group(with_context_parallel=True),
        model=mpu.get_model_parallel_group(),
        embedding=mpu.get_embedding_group(check_initialized=False),
    )
