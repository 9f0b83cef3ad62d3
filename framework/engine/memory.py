"""Estimates a rank's memory, and from that chooses the size of micro-batches and whether to recompute activations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from framework.core.errors import bullets
from framework.models.loading.size import ModelSize
from framework.parallel import ParallelLayout

GIB = 2**30
# The share of what weights and optimizer leave that activations may take. The rest is for what is not counted.
USABLE = 0.75
MIN_TOKENS = 128
# Tensors of a parameter's size that an optimizer keeps. Others are taken to be like Adam.
_STATES = {"SGD": 0, "Adafactor": 0, "Adagrad": 1, "ASGD": 1, "Muon": 1, "RMSprop": 1}


@dataclass(frozen=True)
class Footprint:
    size: ModelSize
    itemsize: int
    """Of the precision."""
    frozen_itemsize: int
    states: int
    head_bytes: int
    """The most logits that the head holds."""
    zero_stage: int = 0
    """3 for FSDP."""
    replicas: int = 1
    layout: ParallelLayout = ParallelLayout()  # noqa: RUF009

    @staticmethod
    def states_of(optimizer: Mapping[str, Any]) -> int:
        return _STATES.get(optimizer["type"], 2) + bool(optimizer.get("momentum") and optimizer["type"] != "Muon")

    @property
    def weights(self) -> int:
        size, (tensor, pipeline, _) = self.size, self.layout.sizes
        halved = min(size.multiplied, size.parameters - size.trained) * (4 - self.frozen_itemsize)
        return (4 * size.parameters - halved) // (tensor * pipeline * self._split(3))

    @property
    def fixed(self) -> int:
        """Weights, gradients and optimizer state."""
        trained = 4 * self.size.trained // (self.layout.sizes[0] * self.layout.sizes[1])
        return self.weights + trained // self._split(2) + self.states * trained // self._split(1)

    def activations(self, tokens: int, recompute: bool) -> int:
        size, (tensor, _, context) = self.size, self.layout.sizes
        # A Llama layer keeps about four fp32 tensors of the model's width between its blocks, and inside them six
        # more and four of the MLP's width, all in the precision's dtype.
        between = 4 * size.width * 4 // (tensor if self.layout.sequence_parallel else 1)
        layer = between + (6 * max(size.width, size.attention_width) + 4 * size.inner) * self.itemsize // tensor
        # The first of several stages has fewer layers, and as many more micro-batches under way.
        per_token = size.layers * between // 4 + layer if recompute else size.layers * layer
        logits = min(self.head_bytes, tokens * size.head // size.width * self.itemsize // tensor)
        # Autocast keeps a copy of each fp32 matrix from forward to backward, unless a sharded run makes it again.
        is_made_again = size.trained == size.parameters and (self.zero_stage or self.layout.processes > 1)
        copies = size.multiplied * 2 * (self.itemsize < self.frozen_itemsize and not (recompute or is_made_again))
        return tokens * per_token // context + logits + copies

    def _split(self, stage: int) -> int:
        return self.replicas if self.zero_stage >= stage else 1


@dataclass(frozen=True)
class MemoryPlan:
    max_tokens: int
    recompute: bool
    reason: str


def plan_memory(footprint: Footprint, free: int, largest: int, ideal: int, tokens: Any, recompute: Any) -> MemoryPlan:
    """`tokens` and `recompute` are the config's, or `auto`. `largest` is the largest row, and more than `ideal` tokens
    gain nothing. Smaller micro-batches are tried before recomputing, down to a quarter of that."""

    def fits(count: int, again: bool) -> bool:
        return footprint.activations(count, again) <= USABLE * (free - footprint.fixed)

    if recompute == "auto":
        recompute = not fits(max(largest, ideal // 4 if tokens == "auto" else tokens), False)
    if tokens != "auto":
        return MemoryPlan(tokens, recompute, "as configured")
    tokens = ideal
    while tokens > MIN_TOKENS and not fits(tokens, recompute):
        tokens //= 2
    reason = "more would gain nothing" if tokens == ideal else f"what {free / GIB:.1f} GiB of free memory allow"
    return MemoryPlan(tokens, recompute, reason)


def shortage(footprint: Footprint, free: int, largest: int, recompute: bool) -> str:
    """The estimate, and the settings under which it is smaller than `free`."""
    fitting = [
        f"{change}: about {needed / GIB:.1f} GiB"
        for change, other, again in _changes(footprint, recompute, free, largest)
        if (needed := other.fixed + other.activations(largest, again)) <= free
    ]
    activations = footprint.activations(largest, recompute)
    return (
        f"By estimate it needs {(footprint.fixed + activations) / GIB:.1f} GiB a device, and {free / GIB:.1f} GiB are "
        f"free: {footprint.fixed / GIB:.1f} for weights, gradients and optimizer state, and {activations / GIB:.1f} "
        f"for the activations of the largest row, of {largest:,} tokens. "
        + (f"These would fit:\n{bullets(fitting)}" if fitting else "Use a smaller model, or a lower max_length.")
    )


def _changes(now: Footprint, recompute: bool, free: int, largest: int) -> Iterator[tuple[str, Footprint, bool]]:
    size = now.size
    if not recompute:
        yield "train.activation_checkpointing=true", now, True
    if size.trained == size.parameters:
        adapter = 16 * size.layers * (11 * size.width + 3 * size.inner)  # Of rank 16, on a Llama's seven matrices.
        with_lora = replace(size, parameters=size.parameters + adapter, trained=adapter)
        yield "model.lora={}", replace(now, size=with_lora, frozen_itemsize=now.itemsize), True
    for devices in (2**power for power in range(1, 11)):
        sharded = replace(now, zero_stage=3, replicas=devices, layout=ParallelLayout())
        if sharded.fixed + sharded.activations(largest, True) <= USABLE * free:
            yield f"parallel.type=FullyShardedDataParallel on {devices} devices", sharded, True
            return
