"""megatron-core's process groups."""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

from framework.core.runtime import distributed


@dataclass(frozen=True)
class Groups:
    tensor: Any
    pipeline: Any
    context: Any
    data: Any
    data_and_context: Any
    """The ranks that hold the same weights as this one."""
    model: Any
    """Tensor and pipeline: ranks that hold one whole model between them."""
    embedding: Any
    """The first and the last stage's."""


@functools.cache
def megatron_groups(tensor: int, pipeline: int, context: int) -> Groups:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of Transformer Engine and Apex, which are not used here.
        from megatron.core import parallel_state as mpu

    if mpu.model_parallel_is_initialized():
        mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(
        tensor_model_parallel_size=tensor,
        pipeline_model_parallel_size=pipeline,
        context_parallel_size=context,
        distributed_timeout_minutes=int(distributed.COLLECTIVE_TIMEOUT.total_seconds() // 60),
        create_gloo_process_groups=False,
    )
    return Groups(
        mpu.get_tensor_model_parallel_group(),
        mpu.get_pipeline_model_parallel_group(),
        mpu.get_context_parallel_group(),
        mpu.get_data_parallel_group(),
        mpu.get_data_parallel_group(with_context_parallel=True),
        mpu.get_model_parallel_group(),
        mpu.get_embedding_group(check_initialized=False),
    )
