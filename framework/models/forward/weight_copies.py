"""Casts the trained matrices to half precision once for many passes, where autocast would cast them in each pass.

A copy exists only inside `WeightCopies.made`, in which no weight changes, so none can be out of date. It is read only
where autocast would have made the same one (`patches/copied_weights.py`), so results do not change.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from framework.core import Model
from framework.models.layers import decoder_layers, is_plain_linear, uses_experts_interface
from framework.models.lora import base_model_of
from framework.models.patches.copied_weights import holding_copies, read_from_copies
from framework.models.patches.replace import replacing


class WeightCopies:
    """The half-precision copies of a model's linear layers, fused experts and output layer.

    Args:
        model: An unsharded transformers model.
        dtype: The dtype in which it computes.
    """

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._exist = False
        self._matrices: dict[nn.Module, list[str]] = {}
        in_layers = [module for layer in decoder_layers(model) for module in layer.modules()]
        for module in dict.fromkeys([*in_layers, base_model_of(model).get_output_embeddings()]):
            if is_plain_linear(module) and read_from_copies(module):
                self._matrices[module] = ["weight"]
            elif uses_experts_interface(module):
                self._matrices[module] = [name for name, p in module.named_parameters(recurse=False) if p.ndim == 3]

    @contextmanager
    def made(self) -> Iterator[None]:
        """Make the copies, unless an outer block has, and free them afterwards."""
        with ExitStack() as stack:
            if not self._exist:
                stack.enter_context(replacing(self, "_exist", True))
                for module, names in self._matrices.items():
                    stack.enter_context(holding_copies(module, names, self.dtype))
            yield
