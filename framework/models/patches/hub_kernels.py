"""Keeps transformers from downloading native code from the Hub, and from swapping it into a model.

A model that has `use_kernels` on, as transformers may load it by default, looks for kernels whenever it changes between
training and evaluation. Without a network that fails, and with one the model is no longer the one that the start-up
checks compared. Our own loaders pass `use_kernels=False`. This module covers the other ways in.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import NoReturn

from torch import nn

from framework.core import ModelConfig
from framework.core.private import transformers_names
from framework.models.patches.replace import replacing

_BUILT_IN_EXPERTS = (None, "eager", "batched_mm", "grouped_mm")


def remove_hub_kernels(model: nn.Module) -> None:
    """Turn Hub kernels off in a model that other code has loaded, and in each transformers model inside it."""
    from transformers import PreTrainedModel

    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.use_kernels:
            module.use_kernels = False


def forget_named_kernels(config: ModelConfig) -> None:
    """Drop the implementations that a model's `config.json` names, which transformers may fetch from the Hub."""
    transformers_names.forget_attention_implementation(config)
    if transformers_names.experts_implementation(config) not in _BUILT_IN_EXPERTS:
        transformers_names.forget_experts_implementation(config)


@contextmanager
def refusing_kernel_downloads() -> Iterator[None]:
    """Fail the downloads that models such as RWKV start as they are built, whatever `use_kernels` says.

    Those models then use their plain implementation.
    """
    from transformers.integrations import hub_kernels

    with replacing(hub_kernels, "get_kernel", _refuse):
        yield


def import_bitsandbytes() -> None:
    """Import it without the kernel that it would fetch for a CPU with bf16. peft would import it for any adapter."""
    if "bitsandbytes" in sys.modules or not (find_spec("bitsandbytes") and find_spec("kernels")):
        return
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")  # It would advise installing what is installed.
    with replacing(import_module("kernels"), "get_kernel", _refuse), replacing(logger, "disabled", True):
        import_module("bitsandbytes")


def _refuse(name: str, *arguments: object, **options: object) -> NoReturn:
    raise FileNotFoundError(f"Espalier does not download the kernel {name}")
