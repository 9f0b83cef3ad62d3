"""Gives the simulated device a kernel for each of torch's operations that has one for the CPU.

An Ascend card gets only those in torch-npu's list. As on the real one, any other is built from smaller operations if
torch knows how, and otherwise runs on the host. That is counted as a wait, whose reason starts with `NO_KERNEL`.
"""

import functools
from pathlib import Path

import torch

from tests.simulator import native
from tests.simulator.cards import Card

NO_KERNEL = "no kernel for "

_GENERIC_KEYS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional", "CompositeImplicitAutograd")
_STORAGE_OPERATIONS = {
    "copy_",
    "empty.memory_format",
    "empty_strided",
    "record_stream",
    "resize_",
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
    "set_.source_Tensor",
}
# These have no CPU kernel of their own, but are one kernel on a device, and so run on the host as a whole.
_RUN_WHOLE = {"_chunk_cat", "_chunk_cat.out", "convolution", "convolution_backward", "split_with_sizes_copy.out"}
# `kernels.py` emulates the first two. The others concern only the CPU.
_LEFT_OUT = {"histc", "_grouped_mm", "_fused_sdp_choice", "set_"}


def dispatch_key(card: Card) -> str:
    """Return the key under which torch's dispatcher keeps the card's kernels."""
    return "CUDA" if card.kind == "cuda" else "PrivateUse1"


def install(card: Card) -> None:
    """Register the kernels. In a CUDA build of torch, they take the place of the real ones."""
    core = native.library()
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified_name.partition("::")
        if namespace != "aten":
            continue
        if name in _STORAGE_OPERATIONS:
            core.register_storage_operation(name.encode())
        elif not _runs_on_host(name):
            continue
        elif _is_view(name):
            core.register_view_operation(name.encode())
        elif card.kind == "cuda" or name in ascend_operations():
            core.register_compute_operation(name.encode())
        elif not any(_has_kernel(name, key) for key in _GENERIC_KEYS):
            core.register_host_operation(name.encode())


@functools.cache
def ascend_operations() -> frozenset[str]:
    """Return the aten operations for which torch-npu has a kernel, such as `add.Tensor`."""
    lines = Path(__file__).with_name("ascend_operations.txt").read_text().splitlines()
    return frozenset(line for line in lines if not line.startswith("#"))


def _has_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


def _runs_on_host(name: str) -> bool:
    if name in _LEFT_OUT or name.endswith("for_cpu"):
        return False
    # On a device these are one launch for a list of tensors, while their generic kernels would loop over it.
    is_foreach = name.startswith("_foreach_") and "out" not in name.partition(".")[2]
    return is_foreach or name in _RUN_WHOLE or _has_kernel(name, "CPU")


def _is_view(name: str) -> bool:
    base, _, overload = name.partition(".")
    aliases = [result.alias_info for result in torch._C._get_schema(f"aten::{base}", overload).returns]
    return name == "is_set_to" or any(alias is not None and not alias.is_write for alias in aliases)
