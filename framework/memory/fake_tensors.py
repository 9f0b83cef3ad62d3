"""Runs a model on fake tensors, which have shapes and no values, and follows the memory that real ones would take."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from framework.core.private.torch_names import TorchDispatchMode, tree_leaves
from framework.models.loading.mapped import storage_dtype


def _unordered(tensor: Tensor) -> tuple[int, ...]:
    return tuple(sorted(tensor.shape))


def make_fake(model: nn.Module) -> None:
    """Replace the meta tensors with fake ones on the CPU, since autocast does not act on the meta device."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            fake = nn.Parameter(torch.empty(parameter.shape, dtype=storage_dtype(parameter)), parameter.requires_grad)
            if fake.requires_grad:  # Gradients are estimated with the weights.
                fake.register_post_accumulate_grad_hook(lambda tensor: setattr(tensor, "grad", None))
            module.register_parameter(name, fake)
        for name, buffer in list(module.named_buffers(recurse=False)):
            module.register_buffer(name, torch.empty(buffer.shape, dtype=storage_dtype(buffer)))


class Tracker(TorchDispatchMode):
    """Follows the bytes of live tensors, as a pair: those that grow with the tokens, and those shaped like a weight.

    It raises the `peak` of its present `watcher`, such as the layer that is running.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.weight_shapes = {_unordered(parameter) for parameter in model.parameters()}
        self.live = np.zeros(2, np.int64)
        self.watcher: Any = None

    def __torch_dispatch__(
        self,
        operation: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = operation(*args, **(kwargs or {}))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not outputs:
            return result
        known = [leaf.untyped_storage() for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if not any(storage is other for other in known):
                column = 1 if _unordered(tensor) in self.weight_shapes else 0
                self.live[column] += storage.nbytes()
                weakref.finalize(storage, self._release, column, storage.nbytes())
        if self.watcher is not None:
            self.watcher.peak = np.maximum(self.watcher.peak, self.live)
        return result

    def _release(self, column: int, size: int) -> None:
        self.live[column] -= size


class _GroupedProduct(torch.autograd.Function):
    """Stands for the experts' matrix product, which torch can fake in bf16 only."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weights: Tensor) -> Tensor:
        ctx.shapes = inputs.shape, weights.shape
        ctx.save_for_backward(inputs if weights.requires_grad else None, weights)
        return inputs.new_empty(len(inputs), weights.shape[-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.shapes, ctx.needs_input_grad, strict=True)
        return tuple(gradient.new_empty(shape) if is_needed else None for shape, is_needed in pairs)


class StandIns(TorchFunctionMode):
    """Answers the calls that fake tensors cannot."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name = getattr(function, "__name__", "")
        if name == "__bool__":  # Models ask for the unusual: whether there is padding, or a length past a limit.
            return False
        if name in ("grouped_mm", "_grouped_mm", "grouped_mm_fallback"):
            return _GroupedProduct.apply(*args[:2])
        return function(*args, **(kwargs or {}))
