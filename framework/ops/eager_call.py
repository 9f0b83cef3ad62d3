"""A custom operation that runs a differentiable function eagerly, as one node of a compiled graph.

Tree attention and the recurrent scans depend on the shape of a token tree, which changes with every micro-batch.
Traced, they would be compiled again each time, and left out, they would cut a layer's graph in pieces.

The function runs under ordinary autograd. Its graph waits for the backward pass behind a *ticket*, a tiny tensor that
the compiled graph saves like any other, so that activation checkpointing drops and remakes both together. The inputs
and the output are saved by the compiled graph alone, and handed back in backward.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from framework.core.private.torch_names import (
    DispatchKey,
    ForceDispatchKeyGuard,
    excluded_dispatch_keys,
    included_dispatch_keys,
)
from framework.ops.autograd import Context

_functions: dict[str, Callable[..., Tensor]] = {}


def register(name: str, function: Callable[..., Tensor]) -> str:
    """Let `eager_call` run `function`, and return `name`. Compiled code is cached with it, so it must be stable."""
    _functions[name] = function
    return name


def eager_call(name: str, inputs: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return what the function registered as `name` gives for `inputs`, which has this `shape`, in this `dtype`."""
    kind = inputs[0].device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    needs_gradient = [torch.is_grad_enabled() and tensor.requires_grad for tensor in inputs]
    return _forward(name, [tensor.contiguous() for tensor in inputs], needs_gradient, shape, dtype, autocast)[0]


@dataclass
class _Saved:
    """A tensor that the function saved for backward. Of an input or the output, only its view is kept."""

    tensor: Tensor | None
    view: tuple[int, torch.Size, tuple[int, ...], int] | None = None

    def release(self, owners: Sequence[Tensor]) -> None:
        assert self.tensor is not None
        for number, owner in enumerate(owners):
            offset = self.tensor.storage_offset() - owner.storage_offset()
            reach = sum((size - 1) * step for size, step in zip(self.tensor.shape, self.tensor.stride(), strict=True))
            is_alias = self.tensor.untyped_storage() is owner.untyped_storage() and self.tensor.dtype == owner.dtype
            if is_alias and 0 <= offset <= offset + reach < owner.numel():
                self.view = number, self.tensor.shape, self.tensor.stride(), int(offset)
                self.tensor = None
                return

    def restore(self, owners: Sequence[Tensor]) -> None:
        if self.view is not None:
            number, shape, stride, offset = self.view
            self.tensor = owners[number].as_strided(shape, stride, owners[number].storage_offset() + offset)


@dataclass(frozen=True)
class _Graph:
    """The autograd graph of one call, which holds neither its inputs nor its output."""

    inputs: list[GradientEdge]
    output: GradientEdge
    saved: list[_Saved]


_graphs: dict[int, _Graph] = {}
_ticket_numbers = itertools.count()


class _Attached(torch.autograd.Function):
    """Makes a tensor require a gradient without making it a leaf, which its graph would keep alive."""

    @staticmethod
    def forward(ctx: Context[None], anchor: Tensor, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Context[None], gradient: Tensor) -> tuple[None, None]:
        return None, None


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Turn autograd back on, which the dispatcher turns off inside an operation."""
    excluded = excluded_dispatch_keys()
    for key in (
        DispatchKey.AutogradFunctionality,
        DispatchKey.AutogradOther,
        DispatchKey.AutogradNestedTensor,
        DispatchKey.ADInplaceOrView,
    ):
        excluded = excluded.remove(key)
    with ForceDispatchKeyGuard(included_dispatch_keys(), excluded), torch.enable_grad():
        yield


@torch.library.custom_op("espalier::eager_call", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _forward(
    name: str,
    inputs: list[Tensor],
    needs_gradient: list[bool],
    shape: Sequence[int],
    dtype: torch.dtype,
    autocast: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    saved: list[_Saved] = []

    def save(tensor: Tensor) -> _Saved:
        saved.append(_Saved(tensor.detach()))
        return saved[-1]

    with (
        _with_autograd(),
        torch.autocast(inputs[0].device.type, autocast, enabled=autocast is not None),
        torch.autograd.graph.saved_tensors_hooks(save, lambda entry: entry.tensor),
    ):
        anchor = torch.empty(0, requires_grad=True)
        attached = [
            _Attached.apply(anchor, tensor.detach()) if needed else tensor.detach()
            for tensor, needed in zip(inputs, needs_gradient, strict=True)
        ]
        output = _functions[name](*attached).to(dtype).contiguous()
        ticket = torch.tensor([next(_ticket_numbers)])
        if output.requires_grad:
            edges = [get_gradient_edge(tensor) for tensor in attached if tensor.requires_grad]
            _graphs[int(ticket)] = _Graph(edges, get_gradient_edge(output), list(saved))
            weakref.finalize(ticket.untyped_storage(), _graphs.pop, int(ticket), None)
    for entry in saved:
        entry.release([*inputs, output])
    saved.clear()
    return output.detach(), ticket


@_forward.register_fake
def _forward_shapes(
    name: str,
    inputs: list[Tensor],
    needs_gradient: list[bool],
    shape: Sequence[int],
    dtype: torch.dtype,
    autocast: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    return inputs[0].new_empty(shape, dtype=dtype), torch.empty(1, dtype=torch.int64, device="cpu")


@torch.library.custom_op("espalier::eager_call_backward", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _backward(
    gradient: Tensor, ticket: Tensor, inputs: list[Tensor], output: Tensor, needs_gradient: list[bool]
) -> list[Tensor]:
    graph = _graphs.pop(int(ticket))
    for entry in graph.saved:
        entry.restore([*inputs, output])
    graph.saved.clear()
    with _with_autograd():
        gradients = torch.autograd.grad([graph.output], graph.inputs, [gradient], allow_unused=True)
    results: list[Tensor] = []
    for tensor, result in zip(itertools.compress(inputs, needs_gradient), gradients, strict=True):
        result = torch.zeros_like(tensor) if result is None else result.contiguous()
        # An operation's results may share no memory with its arguments or with each other.
        is_alias = any(result.untyped_storage() is other.untyped_storage() for other in (gradient, *results))
        results.append(result.clone() if is_alias or result.storage_offset() else result)
    return results


@_backward.register_fake
def _backward_shapes(
    gradient: Tensor, ticket: Tensor, inputs: list[Tensor], output: Tensor, needs_gradient: list[bool]
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in itertools.compress(inputs, needs_gradient)]


def _keep(ctx: Context[list[bool]], inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, tensors, ctx.carried, *_ = inputs  # It carries `needs_gradient`.
    ctx.save_for_backward(*output, *tensors)


def _differentiate(
    ctx: Context[list[bool]], gradient: Tensor, unused: Tensor
) -> tuple[list[Tensor | None] | None, ...]:
    output, ticket, *inputs = ctx.saved_tensors
    gradients = iter(_backward(gradient.contiguous(), ticket, inputs, output, ctx.carried))
    return None, [next(gradients) if needed else None for needed in ctx.carried], None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_keep)
