"""Runs LoRA's linear layers in half precision. Importing this imports peft.

peft rounds the frozen product and then adds the adapter's, so whatever is under half a unit in the last place is lost.
Here the frozen product accumulates onto the adapter's in fp32, which also saves a pass over the output.
"""

import torch
from peft.tuners.lora.layer import Linear
from torch import Tensor, nn

from framework.core import Model
from framework.core.private.torch_names import forward_hooks
from framework.core.runtime.device import compute_dtype
from framework.models.layers import is_plain_linear, uses_experts_interface
from framework.models.patches.copied_weights import has_stock_forward
from framework.models.patches.replace import replace_class
from framework.ops.rounding import round_sum
from framework.ops.summed_products import sum_of_products


def keep_adapter_outputs(model: Model) -> bool:
    """Change the forward pass of each adapter on a linear layer or on experts. Weights and merging stay peft's.

    Returns:
        Whether a new adapter's layers now round otherwise than the bare ones, as with a bias or DoRA.
    """
    rounds_otherwise = False
    for layer in model.modules():
        if uses_experts_interface(layer):
            layer.keeps_adapter_outputs = True  # `grouped_experts` reads it.
        if type(layer) is not Linear:
            continue
        if is_fusable(layer):
            replace_class(layer, FusedLinear)
            rounds_otherwise |= any(layer.use_dora.values()) or layer.base_layer.bias is not None
        else:
            # peft sums in the dtype of the frozen layer's output.
            replace_class(layer, WideLinear)
            layer.base_layer.register_forward_hook(_widen_output)
    return rounds_otherwise


def is_fusable(layer: Linear) -> bool:
    """Return whether this is LoRA or DoRA on a whole matrix, with no hook that calling its parts would have run."""
    base = layer.base_layer
    parts = [base, *layer.lora_A.values(), *layer.lora_B.values()]
    is_patched = any(not has_stock_forward(part) or forward_hooks(part) for part in parts)
    is_plain = all(layer.use_dora[name] for name in layer.lora_variant) and not any(layer.lora_bias.values())
    return is_plain and not is_patched and (is_plain_linear(base) or hasattr(base, "add_product_to"))


def _widen_output(module: nn.Module, arguments: object, output: Tensor) -> Tensor:
    return output.float()


class WideLinear(Linear):
    """Sums in fp32 and rounds stochastically. It serves peft's other variants, and tensor parallelism's layers."""

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        total = super().forward(x, *args, **kwargs)
        dtype = compute_dtype(x)
        return total if dtype == torch.float32 else round_sum(total, dtype)


class FusedLinear(Linear):
    """Computes `x @ W.T + scaling * x @ A.T @ B.T` in three products, with no other pass over the output."""

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        active = [name for name in self.active_adapters if name in self.lora_A]
        if len(active) != 1 or self.disable_adapters or self.merged or args or kwargs:
            return super().forward(x, *args, **kwargs)
        (adapter,) = active
        dtype = compute_dtype(x)
        rows = x.reshape(-1, x.shape[-1]).to(dtype)
        dropped = self.lora_dropout[adapter](rows)
        if self.use_dora[adapter]:
            output = self._with_magnitudes(adapter, rows, dropped)
        else:
            output = self._products(adapter, rows, dropped)
        # The bias lies on the grid, and would swallow the adapter's term if it were added first.
        if self.base_layer.bias is not None:
            output = output + self.base_layer.bias.to(dtype)
        return output.view(*x.shape[:-1], -1)

    def _products(self, adapter: str, rows: Tensor, dropped: Tensor) -> Tensor:
        """Return the frozen layer's product with `rows`, plus the adapter's with `dropped`."""
        base = self.base_layer
        narrow = dropped @ self.lora_A[adapter].weight.to(rows.dtype).T
        up = (self.lora_B[adapter].weight * self.scaling[adapter]).to(rows.dtype)
        if is_plain_linear(base):
            return sum_of_products(narrow, up, rows, base.weight, isinstance(base, nn.Linear))
        return base.add_product_to(narrow @ up.T, rows)

    def _with_magnitudes(self, adapter: str, rows: Tensor, dropped: Tensor) -> Tensor:
        """Apply DoRA. peft takes the norms in the input's dtype, whose rounding is far larger than their updates."""
        base = self.base_layer
        weight = base.weight if isinstance(base, nn.Linear) else base.weight.T
        with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
            change = self.lora_B[adapter].weight.float() @ self.lora_A[adapter].weight.float()
            norms = torch.linalg.vector_norm(weight + self.scaling[adapter] * change, dim=1)
        total = self._products(adapter, dropped, dropped) * (self.lora_magnitude_vector[adapter].weight.float() / norms)
        if self.training and not isinstance(self.lora_dropout[adapter], nn.Identity):
            total = total + (rows - dropped) @ weight.to(rows.dtype).T  # Only the adapter's change is dropped.
        return total if rows.dtype == torch.float32 else round_sum(total, rows.dtype)
