"""Runs LoRA's linear layers in half precision. Importing this imports peft.

peft rounds the frozen product and then adds the adapter's, so whatever is under half a unit in the last place is lost.
Here the frozen product accumulates onto the adapter's in fp32, which also saves a pass over the output.
"""

from typing import Any

import torch
from peft.tuners.lora.layer import Linear
from torch import Tensor, nn

from framework.core.runtime.device import compute_dtype
from framework.models.layers import is_plain_linear
from framework.ops.rounding import round_sum
from framework.ops.summed_products import sum_of_products


def keep_adapter_outputs(model: Any) -> bool:
    """Change the forward pass of each adapter on a linear layer. Its weights, names and merging stay peft's.

    Returns:
        Whether a new adapter's layers now round otherwise than the bare ones, which add their bias before rounding.
    """
    adds_bias_apart = False
    for layer in model.modules():
        if type(layer) is not Linear:
            continue
        if _is_fusable(layer):
            layer.__class__ = FusedLinear
            adds_bias_apart = adds_bias_apart or layer.base_layer.bias is not None
        else:
            # peft sums in the dtype of the frozen layer's output.
            layer.__class__ = WideLinear
            layer.base_layer.register_forward_hook(_widen_output)
    return adds_bias_apart


def _is_fusable(layer: Any) -> bool:
    """Return whether this is plain LoRA on a whole matrix, with no hook that calling its parts would have run."""
    base = layer.base_layer
    parts = [base, *layer.lora_A.values(), *layer.lora_B.values()]
    is_patched = any("forward" in vars(part) or part._forward_hooks or part._forward_pre_hooks for part in parts)
    is_plain = not layer.lora_variant and not any(layer.lora_bias.values())
    return is_plain and not is_patched and (is_plain_linear(base) or hasattr(base, "add_product_to"))


def _widen_output(module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
    return output.float()


class WideLinear(Linear):
    """Sums in fp32 and rounds stochastically. It serves DoRA, and layers that tensor parallelism has split."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        total = super().forward(x, *args, **kwargs)
        dtype = compute_dtype(x)
        return total if dtype == torch.float32 else round_sum(total, dtype)


class FusedLinear(Linear):
    """Computes `x @ W.T + scaling * x @ A.T @ B.T` in three products, with no other pass over the output."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        active = [name for name in self.active_adapters if name in self.lora_A]
        if len(active) != 1 or self.disable_adapters or self.merged or args or kwargs:
            return super().forward(x, *args, **kwargs)
        (adapter,) = active
        base = self.base_layer
        dtype = compute_dtype(x)
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        down = self.lora_A[adapter].weight.to(dtype)
        up = (self.lora_B[adapter].weight * self.scaling[adapter]).to(dtype)
        narrow = self.lora_dropout[adapter](rows) @ down.T
        if is_plain_linear(base):
            output = sum_of_products(narrow, up, rows, base.weight, isinstance(base, nn.Linear))
        else:
            output = base.add_product_to(narrow @ up.T, rows)
        if base.bias is not None:  # It lies on the grid, so it would swallow the adapter's term if it came first.
            output = output + base.bias.to(dtype)
        return output.view(*x.shape[:-1], -1)
