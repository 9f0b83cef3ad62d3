"""Estimates a rank's memory, and from that chooses the size of micro-batches and whether to checkpoint activations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from framework.core.errors import bullets
from framework.models.loading.size import ModelSize
from framework.parallel import ParallelLayout

GIB = 2**30
# Activations may take this share of what weights and optimizer leave free. The rest is for what is not estimated.
USABLE = 0.75
MIN_TOKENS = 128
# How many tensors of a parameter's size each optimizer keeps. Any other is taken to be like Adam.
_OPTIMIZER_STATES = {"SGD": 0, "Adafactor": 0, "Adagrad": 1, "ASGD": 1, "Muon": 1, "RMSprop": 1}


@dataclass(frozen=True)
class Footprint:
    """The memory that one rank needs. All results are in bytes.

    Attributes:
        size: The model's dimensions.
        itemsize: Bytes per element of the compute dtype.
        frozen_itemsize: Bytes per element of the frozen matrices.
        states: How many tensors the optimizer keeps for each trained parameter.
        head_bytes: The most memory that the head spends on logits.
        zero_stage: What is sharded across replicas, as ZeRO numbers it. FSDP is stage 3.
        replicas: The number of data-parallel replicas.
        layout: The tensor, pipeline and context sizes.
    """

    size: ModelSize
    itemsize: int
    frozen_itemsize: int
    states: int
    head_bytes: int
    zero_stage: int = 0
    replicas: int = 1
    layout: ParallelLayout = ParallelLayout()  # noqa: RUF009

    @staticmethod
    def states_of(optimizer: Mapping[str, Any]) -> int:
        """Return `states` for a `train.optimizer` section."""
        states = _OPTIMIZER_STATES.get(optimizer["type"], 2)
        has_momentum_buffer = optimizer.get("momentum") and optimizer["type"] != "Muon"
        return states + 1 if has_momentum_buffer else states

    @property
    def weights(self) -> int:
        size, (tensor, pipeline, _) = self.size, self.layout.sizes
        saved = min(size.multiplied, size.parameters - size.trained) * (4 - self.frozen_itemsize)
        return (4 * size.parameters - saved) // (tensor * pipeline * self._shards_from_stage(3))

    @property
    def fixed(self) -> int:
        """The memory of weights, gradients and optimizer state, which does not depend on the batch."""
        tensor, pipeline, _ = self.layout.sizes
        trained = 4 * self.size.trained // (tensor * pipeline)
        gradients = trained // self._shards_from_stage(2)
        return self.weights + gradients + self.states * trained // self._shards_from_stage(1)

    def activations(self, tokens: int, recompute: bool) -> int:
        """Return the memory of a micro-batch of `tokens`, with or without activation checkpointing."""
        size, (tensor, _, context) = self.size, self.layout.sizes
        # A Llama layer keeps about four fp32 tensors of the model's width between its blocks. Inside them it keeps six
        # more of that width and four of the MLP's, all in the compute dtype.
        between = 4 * size.width * 4 // (tensor if self.layout.sequence_parallel else 1)
        layer = between + (6 * max(size.width, size.attention_width) + 4 * size.inner) * self.itemsize // tensor
        # Pipeline stages change nothing: the first has fewer layers, but as many more micro-batches in flight.
        per_token = size.layers * between // 4 + layer if recompute else size.layers * layer
        logits = min(self.head_bytes, tokens * size.head // size.width * self.itemsize // tensor)
        return tokens * per_token // context + logits + self._autocast_copies(recompute)

    def _autocast_copies(self, recompute: bool) -> int:
        """Autocast keeps a half-precision copy of each fp32 matrix until backward, unless that makes it again."""
        is_sharded = self.zero_stage > 0 or self.layout.processes > 1
        is_made_again = recompute or (is_sharded and self.size.trained == self.size.parameters)
        return 2 * self.size.multiplied if self.itemsize < self.frozen_itemsize and not is_made_again else 0

    def _shards_from_stage(self, stage: int) -> int:
        return self.replicas if self.zero_stage >= stage else 1


@dataclass(frozen=True)
class MemoryPlan:
    """The tokens in a micro-batch, whether activations are checkpointed, and the reason for that size."""

    max_tokens: int
    recompute: bool
    reason: str


def plan_memory(footprint: Footprint, free: int, largest: int, ideal: int, tokens: Any, recompute: Any) -> MemoryPlan:
    """Settle whichever of `tokens` and `recompute` is `auto`.

    Smaller micro-batches are tried before activation checkpointing, down to a quarter of the `ideal` size.

    Args:
        footprint: The estimate.
        free: The bytes that are free on the device.
        largest: The number of tokens in the largest row.
        ideal: The micro-batch size, in tokens, beyond which a larger one gains no speed.
        tokens: The config's `train.dataloader.max_tokens`.
        recompute: The config's `train.activation_checkpointing`.
    """

    def fits(count: int, checkpoints: bool) -> bool:
        return footprint.activations(count, checkpoints) <= USABLE * (free - footprint.fixed)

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
    """Return a message with the estimate, and with the settings under which the run would fit."""
    remedies = []
    for setting, changed, checkpoints in _remedies(footprint, recompute, free, largest):
        needed = changed.fixed + changed.activations(largest, checkpoints)
        if needed <= free:
            remedies.append(f"{setting}: about {needed / GIB:.1f} GiB")
    activations = footprint.activations(largest, recompute)
    return (
        f"By estimate it needs {(footprint.fixed + activations) / GIB:.1f} GiB a device, and {free / GIB:.1f} GiB are "
        f"free: {footprint.fixed / GIB:.1f} for weights, gradients and optimizer state, and {activations / GIB:.1f} "
        f"for the activations of the largest row, of {largest:,} tokens. "
        + (f"These would fit:\n{bullets(remedies)}" if remedies else "Use a smaller model, or a lower max_length.")
    )


def _remedies(now: Footprint, recompute: bool, free: int, largest: int) -> Iterator[tuple[str, Footprint, bool]]:
    """Yield settings that save memory, each with its footprint and whether it checkpoints activations."""
    size = now.size
    if not recompute:
        yield "train.activation_checkpointing=true", now, True
    if size.trained == size.parameters:
        adapter = 16 * size.layers * (11 * size.width + 3 * size.inner)  # Rank 16 on a Llama's seven matrices.
        with_lora = replace(size, parameters=size.parameters + adapter, trained=adapter)
        yield "model.lora={}", replace(now, size=with_lora, frozen_itemsize=now.itemsize), True
    for devices in (2**power for power in range(1, 11)):
        sharded = replace(now, zero_stage=3, replicas=devices, layout=ParallelLayout())
        if sharded.fixed + sharded.activations(largest, True) <= USABLE * free:
            yield f"parallel.type=FullyShardedDataParallel on {devices} devices", sharded, True
            return
