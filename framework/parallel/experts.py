"""Divides each layer's fused experts over a group of ranks, by transformers' plan and with its exchange of tokens.

A rank keeps consecutive experts, with their part of any adapter. It sends each token to the ranks of that token's
experts, and gets the results back.
"""

import fnmatch
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from framework.core import ConfigError, Model
from framework.core.private.transformers_names import experts_implementation
from framework.models.layers import GROUPED_EXPERTS, decoder_layers
from framework.models.lora import base_model_of, plain_name
from framework.models.patches.replace import replace_forward
from framework.ops.autograd import Context

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

KEY = "parallel.expert_parallel_size"
# The entries of a plan for a module of experts, and for a parameter whose first dimension counts them.
_EXPERTS, _STACKED = "ep_dispatch_experts", "grouped_gemm"


@dataclass(frozen=True)
class Division:
    """Where a tensor has its experts: along `dim`, which runs through all of them `repeats` times."""

    dim: int = 0
    repeats: int = 1

    def part(self, whole: Tensor, index: int, ranks: int) -> Tensor:
        """Return what the rank with this `index` in its group holds."""
        by_rank = whole.unflatten(self.dim, (self.repeats, ranks, -1))
        return by_rank.select(self.dim + 1, index).flatten(self.dim, self.dim + 1).contiguous()

    def joined(self, parts: Tensor) -> Tensor:
        """Return the whole tensor, given those of all ranks along a first dimension."""
        by_rank = parts.unflatten(self.dim + 1, (self.repeats, -1)).movedim(0, self.dim + 1)
        return by_rank.flatten(self.dim, self.dim + 2)


def find_experts(model: Model) -> list[Any]:
    """Return the modules of experts that the model's plan divides, each with any adapters around it.

    There are none if the plan leaves out one of their weights, as it does a norm that all experts share.
    """
    base = base_model_of(model)
    plan = getattr(base, "ep_plan", None) or {}

    def has_style(name: str, style: str) -> bool:
        return any(fnmatch.fnmatchcase(plain_name(name), key) for key, value in plan.items() if value == style)

    in_layers = {module for layer in decoder_layers(model) for module in layer.modules()}
    found = {
        name: module
        for name, module in base.named_modules()
        if module in in_layers and has_style(name, _EXPERTS) and not name.endswith(".base_layer")
    }
    weights = (name for prefix, module in found.items() for name, _ in _innermost(module).named_parameters(prefix))
    return list(found.values()) if all(has_style(name, _STACKED) for name in weights) else []


def why_not_divisible(model: Model, ranks: int) -> str | None:
    """Return why the experts of `model` cannot be divided over so many ranks, with the fix, or None if they can."""
    from transformers import distributed

    if not hasattr(getattr(distributed, "expert_parallel", None), "AllToAllEP"):
        return "it needs a newer transformers. Run: pip install 'transformers>=5.27'"
    counts = {_innermost(module).num_experts for module in find_experts(model)}
    if not counts:
        return (
            f"this {base_model_of(model).config.model_type} model has no experts that can be divided. Remove this key."
        )
    if uneven := [count for count in counts if count % ranks]:
        return f"{ranks} does not divide the {uneven[0]} experts of a layer. Choose a number that does."
    return None


def divide_experts(experts: nn.Module, mesh: "DeviceMesh", alone: "DeviceMesh") -> dict[nn.Parameter, Division]:
    """Leave only this rank's share of `experts`, and return how each parameter was divided.

    Args:
        experts: One of `find_experts`. Its weights may be mapped from files, of which only the share is then read.
        mesh: The ranks that have all experts between them.
        alone: A mesh of this rank alone, since no other rank has the same tokens.
    """
    from transformers.distributed.expert_parallel import AllToAllEP

    layers = list(_nested(experts))
    if len(layers) > 1 and experts_implementation(layers[-1].config) != GROUPED_EXPERTS:
        raise ConfigError(f"{KEY}: an adapter on this model's experts cannot be divided. Remove one of the two.")
    divisions = dict.fromkeys(layers[-1].parameters(), Division())
    for adapted in layers[:-1]:
        # peft stacks the experts along the rank: as the outer index in A, and as the inner index in B.
        divisions |= {matrix.weight: Division() for matrix in adapted.lora_A.values()}
        divisions |= {matrix.weight: Division(1, adapted.r[name]) for name, matrix in adapted.lora_B.items()}
    ranks = mesh.size()
    for parameter, division in divisions.items():
        parameter.data = division.part(parameter.data, mesh.get_local_rank(), ranks)
    for layer in layers:
        layer.num_experts //= ranks
    own = SimpleNamespace(
        forward=functools.partial(_own_experts, experts.forward, ranks), num_experts=layers[-1].num_experts
    )
    replace_forward(experts, functools.partial(_exchange, AllToAllEP(own, mesh, alone)))
    return divisions


def _nested(experts: Any) -> Iterator[Any]:
    """Yield the adapters around a module of experts, the outermost first, and then that module."""
    yield experts
    if hasattr(experts, "base_layer"):
        yield from _nested(experts.base_layer)


def _innermost(experts: nn.Module) -> Any:
    return list(_nested(experts))[-1]


def _exchange(
    exchange: Callable[..., Tensor], hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    return exchange(hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)


def _own_experts(forward: Callable[..., Tensor], ranks: int, tokens: Tensor, *routes: Tensor) -> Tensor:
    """Run the experts on the tokens of all `ranks`, and give their weights the mean of those ranks' gradients.

    Every other weight gets the mean over all replicas, of which sharding supplies the rest for the experts.
    """
    return _ScaledGradient.apply(forward(_ScaledGradient.apply(tokens, ranks), *routes), 1 / ranks)


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context[float], tensor: Tensor, factor: float) -> Tensor:
        ctx.carried = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Context[float], gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.carried, None
