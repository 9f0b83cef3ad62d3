"""vLLM expects a process of its own. These contexts keep its start and its end from changing the trainer's."""

import os
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist

from framework.core.runtime.device import keeping_random_state
from framework.models.patches.replace import replacing


@contextmanager
def keeping_process_settings(device: torch.device, variables: Mapping[str, str]) -> Iterator[None]:
    """Run the block with these environment `variables`, and then undo what vLLM sets as it is imported or started.

    That is the seeds, torch's threads and precision, and variables such as LOCAL_WORLD_SIZE. vLLM's own stay.
    """
    environment = dict(os.environ)
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    threads = torch.get_num_threads()
    precision = torch.get_float32_matmul_precision()
    os.environ.update(variables)
    try:
        # On a CPU, vLLM replaces that function with one that does nothing.
        with keeping_random_state(device), replacing(torch, "set_num_threads", torch.set_num_threads):
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        torch.set_num_threads(threads)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        for name in {*os.environ, *environment}:
            if name.startswith("VLLM_"):
                continue
            if name in environment:
                os.environ[name] = environment[name]
            else:
                del os.environ[name]


@contextmanager
def keeping_default_group() -> Iterator[None]:
    """Let the block destroy process groups, but not the default one, with which all of the trainer's would go."""
    destroy = dist.destroy_process_group

    def destroy_unless_default(group: "dist.ProcessGroup | None" = None) -> None:
        if group is not None and group is not dist.group.WORLD:
            destroy(group)

    with replacing(dist, "destroy_process_group", destroy_unless_default):
        yield
