"""Estimates what FSDP holds unsharded for a moment. In a model with experts, that can exceed a rank's shards."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import nn

from framework.core import Model
from framework.models.layers import decoder_layers
from framework.models.lora import fused_experts

_FP32 = 4


class Entries(NamedTuple):
    """The numbers of trained and of frozen entries in some parameters."""

    trained: int = 0
    frozen: int = 0

    @classmethod
    def of(cls, parameters: set[nn.Parameter]) -> Self:
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        return cls(trained, sum(parameter.numel() for parameter in parameters) - trained)


class _Group(NamedTuple):
    """The bytes of what FSDP gathers at once: its weights, their gradients, and those in fp32 as they are reduced."""

    weights: int
    gradients: int
    reduced: int


@dataclass(frozen=True)
class ExpertSizes:
    """The parts in which FSDP gathers a model that has fused experts.

    Attributes:
        count: The number of experts in a layer.
        total: The entries of all layers' experts, without any adapter.
        experts: The entries of the largest layer's experts, with their adapter.
        beside: The entries of the rest of that layer.
        outside: The entries outside the layers, such as the embeddings and the output layer.
        layers: The number of layers that have experts.
        entries_per_rank: The size of an adapter of rank 1 on the largest layer's experts.
        has_biases: Whether the experts have parameters besides their matrices.
    """

    count: int
    total: int
    experts: Entries
    beside: Entries
    outside: Entries
    layers: int
    entries_per_rank: int = 0
    has_biases: bool = False

    @classmethod
    def of(cls, model: Model) -> Self | None:
        """Measure a model with its adapter. Return None if it has no fused experts."""
        layers = decoder_layers(model)
        stacks = {layer: [layer.get_parameter(name) for name in fused_experts(layer)] for layer in layers}
        sparse = [layer for layer in layers if stacks[layer]]
        if not sparse:
            return None
        largest = max(sparse, key=lambda layer: sum(Entries.of(set(layer.parameters()))))
        experts = {parameter for module in expert_modules(largest) for parameter in module.parameters()}
        owners = {largest.get_submodule(name.rpartition(".")[0]) for name in fused_experts(largest)}
        in_layers = {parameter for layer in layers for parameter in layer.parameters()}
        return cls(
            count=len(stacks[largest][0]),
            total=sum(stack.numel() for layer in sparse for stack in stacks[layer]),
            experts=Entries.of(experts),
            beside=Entries.of(set(largest.parameters()) - experts),
            outside=Entries.of(set(model.parameters()) - in_layers),
            layers=len(sparse),
            entries_per_rank=sum(len(stack) * sum(stack.shape[1:]) for stack in stacks[largest]),
            has_biases=any(parameter.ndim != 3 for owner in owners for parameter in owner.parameters()),
        )

    def with_lora(self, rank: int) -> Self:
        """Return the sizes of the same model when it is frozen, and its experts have an adapter of this `rank`."""
        return replace(
            self,
            experts=Entries(rank * self.entries_per_rank, sum(self.experts)),
            beside=Entries(frozen=sum(self.beside)),
            outside=Entries(frozen=sum(self.outside)),
        )

    def gathered(self, itemsize: int, frozen_itemsize: float, shards: int, expert_ranks: int, kept_layers: int) -> int:
        """Return the most bytes that a rank holds of unsharded weights and gradients, and of their buffers.

        Args:
            itemsize: Bytes per element of the compute dtype.
            frozen_itemsize: Bytes per element of the frozen matrices.
            shards: Over how many ranks the model is sharded.
            expert_ranks: Over how many of them each layer's experts are divided.
            kept_layers: How many further layers stay gathered from the forward pass to the backward pass.
        """

        def group(entries: Entries, ranks: int = 1, stays_fp32: bool = False) -> _Group:
            trained, frozen = (number // ranks for number in entries)
            # Matrices are gathered in half precision, unless an adapter stands beside frozen ones.
            own = _FP32 if stays_fp32 or frozen else itemsize
            return _Group(own * trained + int(frozen_itemsize * frozen), own * trained, _FP32 * trained)

        beside = group(self.beside)
        experts = group(self.experts, expert_ranks, stays_fp32=self.has_biases and expert_ranks > 1)
        layer = _Group(*map(sum, zip(beside, experts, strict=True)))
        if expert_ranks == 1:
            # The next layer arrives, and the one before is still being reduced, while this one's backward pass runs.
            in_layers = 2 * layer.weights + layer.reduced + layer.gradients
        else:
            # Experts and the rest of a layer take turns, so the neighbours of the experts are the small part.
            in_layers = _peak(experts, shards // expert_ranks) + 2 * beside.weights + beside.reduced + beside.gradients
        outside = group(self.outside, stays_fp32=True)
        # Of the gradients outside the layers, the output layer's wait through the backward pass.
        waiting = outside.weights + outside.gradients // 2 + kept_layers * layer.weights
        return max(waiting + in_layers, _peak(outside, shards))


def expert_modules(layer: nn.Module) -> list[nn.Module]:
    """Return the layer's modules of fused experts, each with any adapters around it."""
    names = {name.rpartition(".")[0].replace(".base_layer", "") for name in fused_experts(layer)}
    return [layer.get_submodule(name) for name in sorted(names)]


def _peak(group: _Group, shards: int) -> int:
    """Return the most that one group takes: as it is copied out of its buffer, in backward, or as it is reduced."""
    arriving = group.weights * (2 if shards > 1 else 1)
    return max(arriving, group.weights + group.gradients, group.gradients + group.reduced + group.reduced // shards)
