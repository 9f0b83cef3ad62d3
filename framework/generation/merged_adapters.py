"""Merges LoRA into copies of the weights while a model samples, so that each layer is one product and not three."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.core import Model
from framework.core.runtime.device import Runtime
from framework.models.layers import is_plain_linear
from framework.models.lora import has_adapter
from framework.models.patches.replace import replaced_forward, replacing
from framework.ops.rounding import round_sum

# The copies may take this share of the free memory.
_SHARE_OF_MEMORY = 0.25
# A CPU needs far longer to read a larger matrix than to call its adapter.
_MOST_ENTRIES_ON_CPU = 2**21


class MergedAdapters:
    """The layers of an unsharded model whose adapters are worth merging. The model's own weights never change.

    Args:
        model: A transformers or peft model.
        runtime: The device and the precision.
        free: The bytes that are free, if known.

    Attributes:
        size: The bytes that the copies take. It is 0 if they would not fit.
    """

    def __init__(self, model: Model, runtime: Runtime, free: int | None) -> None:
        self.dtype = runtime.dtype
        self.layers = [layer for layer in model.modules() if _is_mergeable(layer)] if has_adapter(model) else []
        if runtime.device.type == "cpu":
            self.layers = [layer for layer in self.layers if layer.base_layer.weight.numel() <= _MOST_ENTRIES_ON_CPU]
        self.size = sum(layer.base_layer.weight.numel() for layer in self.layers) * self.dtype.itemsize
        if free is not None and self.size > _SHARE_OF_MEMORY * free:
            self.layers = []
            self.size = 0

    @contextmanager
    def made(self) -> Iterator[None]:
        """Inside the block, the layers compute with their merged copies, and give no gradient to any weight."""
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(replacing(layer, "forward", partial(_linear, *self._merged(layer))))
            yield

    @torch.no_grad()
    def _merged(self, layer: Any) -> tuple[Tensor, Tensor | None]:
        base = layer.base_layer
        (adapter,) = layer.active_adapters
        weight = base.weight if isinstance(base, nn.Linear) else base.weight.T
        up = layer.lora_B[adapter].weight.float()
        down = layer.lora_A[adapter].weight.float()
        with torch.autocast(weight.device.type, enabled=False):
            total = torch.addmm(weight.to(self.dtype).float(), up, down, alpha=layer.scaling[adapter])
        # Rounding to nearest would take a small update back to nothing.
        merged = total if self.dtype == torch.float32 else round_sum(total, self.dtype)
        return merged, None if base.bias is None else base.bias.to(self.dtype)


def _linear(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    return F.linear(input, weight, bias)


def _is_mergeable(layer: Any) -> bool:
    """Return whether this is a single plain LoRA in use on a plain matrix, with no dropout at work."""
    from framework.models.patches.lora_products import FusedLinear, Linear, is_fusable

    if type(layer) not in (Linear, FusedLinear) or replaced_forward(layer) is not None or not is_fusable(layer):
        return False
    is_in_use = not (layer.disable_adapters or layer.merged or layer.training)
    is_single = len(layer.lora_A) == 1 and list(layer.lora_A) == layer.active_adapters
    is_plain = is_plain_linear(layer.base_layer) and type(layer.base_layer.weight) is nn.Parameter
    return is_in_use and is_single and is_plain and not layer.lora_variant
