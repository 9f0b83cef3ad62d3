"""Lets the real Inductor and Triton compile for the simulated CUDA card. What they build is counted, and never run.

with compiler.compiling(binaries=False), counters.counting() as counts:
    compiled_layer(hidden).sum().backward()

Every buffer that such a kernel should have written holds zeros, so results mean nothing, and a start-up check that
compares them fails. What a graph calls outside its own kernels, such as `mm` and attention, runs and counts as usual.
"""

import os
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import clear_caches
from triton.backends.compiler import GPUTarget

from tests.simulator import counters, stand_ins
from tests.simulator.cards import Card, current_card
from tests.simulator.device_api import device
from tests.simulator.host_views import on_host

_INDUCTOR_SETTINGS = {
    # A worker process would lack the replacements below.
    "compile_threads": 1,
    # Both load binaries through CUDA's own driver.
    "use_static_cuda_launcher": False,
    "bundle_triton_into_fx_graph_cache": False,
}


class BuiltKernel(NamedTuple):
    """A kernel that was built for the card.

    Attributes:
        name: Its name. Inductor's begin with `triton_`, and those of flex attention with `triton_tem_`.
        shared_memory: The bytes that a block of it needs, or None if no binary was made.
    """

    name: str
    shared_memory: int | None


@contextmanager
def compiling(binaries: bool = True) -> Iterator[list[BuiltKernel]]:
    """Compile for the card inside the block, and yield a list to which each kernel is added as it is built.

    A kernel that needs more shared memory than the card has is listed, and then fails with Triton's own error. Each
    launch is counted under the kernel's name. Compiled graphs are dropped from memory as the block begins and ends.

    Args:
        binaries: Whether Triton compiles Inductor's kernels. Launches are counted alike without that.
    """
    card = current_card()
    if card is None or card.kind != "cuda":
        raise RuntimeError("Kernels are compiled only for a simulated CUDA card.")
    built = []

    def precompile(kernel, *arguments, **options):
        if binaries:
            _build(kernel)
        else:
            built.append(BuiltKernel(kernel.inductor_meta["kernel_name"], None))

    replacements = [
        (triton.runtime.driver, "_active", _Driver(card, built)),
        (triton_helpers, "set_driver_to_gpu", lambda: None),
        (CachingAutotuner, "precompile", precompile),
        (CachingAutotuner, "run", _count_launch),
        (torch._C, "_cuda_getCurrentRawStream", lambda index: 0),
        (torch._C._dynamo.guards, "_empty_strided_cuda", _zeroed_buffer),
    ]
    with ExitStack() as stack:
        stack.enter_context(stand_ins.real_compiler())
        stack.enter_context(config.patch(_INDUCTOR_SETTINGS))
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        # Triton 3.9 warns unless this is set. 1 is what it and all earlier versions do.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
        _forget_graphs()
        stack.callback(_forget_graphs)
        yield built


class _Driver:
    """What Triton asks of a GPU's driver. Triton itself compares a kernel's shared memory with the card's."""

    def __init__(self, card: Card, built: list[BuiltKernel]):
        self._card = card
        self._built = built
        self.utils = types.SimpleNamespace(
            get_device_properties=self._properties,
            load_binary=self._load_binary,
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        major, minor = self._card.capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_current_device(self):
        return device().index

    def get_current_stream(self, index=None):
        return 0

    def launcher_cls(self, source, metadata):
        self._built.append(BuiltKernel(metadata.name, metadata.shared))
        return lambda *arguments: counters.add_launch(metadata.name)

    def _properties(self, index):
        return {
            "max_shared_mem": self._card.shared_memory_per_block,
            "multiprocessor_count": self._card.multiprocessors,
            "mem_clock_rate": self._card.memory_clock_khz,
            "mem_bus_width": self._card.memory_bus_bits,
        }

    def _load_binary(self, name, binary, shared_memory, index):
        """Return a module, a function, its registers, its spills and the most threads that it can have."""
        return None, None, 0, 0, 1024


def _build(kernel: CachingAutotuner) -> None:
    """Compile and load one of Inductor's kernels. A card would time its configurations, and here the first is taken."""
    if not kernel.compile_results:
        kernel.configs = kernel.configs[:1]
        kernel._precompile_worker()
    kernel.compile_results[0].kernel._init_handles()


def _count_launch(kernel: CachingAutotuner, *arguments, **options) -> None:
    counters.add_launch(kernel.inductor_meta["kernel_name"])


def _zeroed_buffer(size, stride, dtype):
    """Fresh memory would give NaN to the operations that do run, and indices that are out of range."""
    buffer = torch.empty_strided(size, stride, dtype=dtype, device=device())
    on_host(buffer).untyped_storage().fill_(0)
    return buffer


def _forget_graphs() -> None:
    """Inductor's graphs cannot run outside the block, and those of the stand-in must not be used inside it."""
    torch._dynamo.reset()
    clear_caches()
