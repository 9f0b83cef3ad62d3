"""Keeps transformers from downloading native code from the Hub, and from swapping it into a model.

A model that has `use_kernels` on, as transformers loads it by default from 5.25.1, looks for kernels whenever it
changes between training and evaluation. Without a network that fails, and with one the model is no longer the one that
the start-up checks compared. Our own loaders pass `use_kernels=False`. This module covers the other ways in.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from torch import nn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_BUILT_IN_EXPERTS = (None, "eager", "batched_mm", "grouped_mm")


def remove_hub_kernels(model: nn.Module) -> None:
    """Turn Hub kernels off in a model that other code has loaded, and in each transformers model inside it."""
    from transformers import PreTrainedModel

    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.use_kernels:
            module.use_kernels = False


def forget_named_kernels(config: "PreTrainedConfig") -> None:
    """Drop the implementations that a model's `config.json` names, which transformers may fetch from the Hub."""
    config._attn_implementation = None
    if config._experts_implementation not in _BUILT_IN_EXPERTS:
        config._experts_implementation = None


@contextmanager
def refusing_kernel_downloads() -> Iterator[None]:
    """Fail the downloads that models such as RWKV start as they are built, whatever `use_kernels` says.

    Those models then use their plain implementation.
    """
    from transformers.integrations import hub_kernels

    def refuse(name: str, *arguments: object, **options: object) -> NoReturn:
        raise FileNotFoundError(f"Espalier does not download the kernel {name}")

    get_kernel = hub_kernels.get_kernel
    hub_kernels.get_kernel = refuse
    try:
        yield
    finally:
        hub_kernels.get_kernel = get_kernel
