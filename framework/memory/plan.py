"""Estimates a rank's memory, and from that chooses the size of micro-batches and whether to checkpoint activations."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from framework.config import Lora
from framework.core import bullets
from framework.memory.size import Activations, Bytes, ModelSize
from framework.models.quantization.targets import BYTES_PER_WEIGHT
from framework.parallel import ParallelLayout

GIB = 2**30
# Activations may take this share of what weights and optimizer leave free. The rest is for what is not estimated.
USABLE = 0.75
MIN_TOKENS = 128
_MAX_TOKENS = 2**20
# A model is taken to need less than this many times the activations of a Llama of its size.
_AMPLE = 64
# With divided experts, a rank's busiest layer is taken to need this many times what an even spread of tokens would.
_BUSIEST_LAYER = 1.25
# An indexer holds its scores three times in fp32: as products, scaled, and after their activation.
_BYTES_PER_INDEX_SCORE = 12
# How many tensors of a parameter's size each optimizer keeps. Any other is taken to be like Adam.
_OPTIMIZER_STATES: dict[str, float] = {
    "SGD": 0,
    "Adafactor": 0,
    "Adagrad": 1,
    "ASGD": 1,
    "Muon": 1,
    "RMSprop": 1,
    "AdamW8bit": 2 * (1 / 4 + 1 / 256),  # A byte an entry, and a scale for each block.
}


class Savings(NamedTuple):
    """What saves memory beyond activation checkpointing: checkpoints in host memory, and MLPs in tiles."""

    offload: bool = False
    tiles: bool = False


NO_SAVINGS = Savings()


@dataclass(frozen=True)
class Footprint:
    """The memory that one rank needs. All results are in bytes.

    Attributes:
        size: The model's dimensions.
        itemsize: Bytes per element of the compute dtype.
        frozen_itemsize: Bytes per element of the frozen matrices.
        states: How many tensors the optimizer keeps for each trained parameter.
        head_bytes: The most memory that the head spends on logits.
        host_room: The host memory that offloaded checkpoints may take. It is 0 on CPU, where offloading frees nothing.
        may_tile: Whether the strategy can run MLPs in tiles.
        zero_stage: What is sharded across replicas, as ZeRO numbers it. FSDP is stage 3.
        replicas: The number of data-parallel replicas over which that is sharded.
        layout: The tensor, pipeline and context sizes.
        measure: Returns the activations of this model, with `tiles` or not and, if its experts are divided, with
            `exchanges`. With None, they are those of a Llama of its size.
        quantization: The format of the frozen linear matrices, `nf4` or `int8`, if they are quantized.
        quantizes_experts: Whether fused experts then have that format too.
        may_quantize: Whether the strategy takes quantized weights and 8-bit optimizer state.
        copies_weights: Whether a step's passes share one half-precision copy of the trained matrices.
        tower_bytes: What image towers that are a part of the model hold for each token of a micro-batch.
        is_fsdp: Whether FSDP shards the model. What it gathers counts only for a model with experts.
        reshards: Whether FSDP frees each layer after its forward pass.
        expert_ranks: Over how many ranks each layer's experts are divided.
        may_divide_experts: Whether the model has experts that could be.
        longest_sequence: The most tokens in a sequence, with which the scores of an indexer grow.
    """

    size: ModelSize
    itemsize: int
    frozen_itemsize: int
    states: float
    head_bytes: int
    host_room: float = 0
    may_tile: bool = True
    zero_stage: int = 0
    replicas: int = 1
    layout: ParallelLayout = ParallelLayout()  # noqa: RUF009
    measure: Callable[..., Activations | None] = lambda **options: None
    quantization: str | None = None
    quantizes_experts: bool = True
    may_quantize: bool = True
    copies_weights: bool = False
    tower_bytes: int = 0
    is_fsdp: bool = False
    reshards: bool = True
    expert_ranks: int = 1
    may_divide_experts: bool = False
    longest_sequence: int = 0

    @staticmethod
    def states_of(optimizer: Mapping[str, Any]) -> float:
        """Return `states` for a `train.optimizer` section."""
        states = _OPTIMIZER_STATES.get(optimizer["type"], 2)
        has_momentum_buffer = optimizer.get("momentum") and optimizer["type"] != "Muon"
        return states + 1 if has_momentum_buffer else states

    @property
    def weights(self) -> int:
        """The memory of the rank's weights, with that of the quantized matrices that are expanded for a moment."""
        size = self.size
        saved = min(size.linear, size.parameters - size.trained_parameters) * (4 - self.frozen_itemsize)
        dequantized = 0
        if self.quantization is not None:
            quantized = size.quantizable_linear + (size.quantizable_experts if self.quantizes_experts else 0)
            saved += int(quantized * (self.frozen_itemsize - BYTES_PER_WEIGHT[self.quantization]))
            dequantized = self.itemsize * size.dequantized_at_once
        tensor, pipeline, _ = self.layout.sizes
        return (4 * size.parameters - saved) // (tensor * pipeline * self._shards_from_stage(3)) + dequantized

    @property
    def gathered(self) -> int:
        """The most memory that FSDP spends on the unsharded weights and gradients of a model with experts."""
        experts = self.size.experts
        if experts is None or not self.is_fsdp:
            return 0
        frozen_itemsize = self.frozen_itemsize if self.quantization is None else BYTES_PER_WEIGHT[self.quantization]
        kept_layers = 0 if self.reshards else experts.layers - 1
        return experts.gathered(self.itemsize, frozen_itemsize, self.replicas, self.expert_ranks, kept_layers)

    @property
    def fixed(self) -> int:
        """The memory of weights, gradients and optimizer state, which does not depend on the batch."""
        tensor, pipeline, _ = self.layout.sizes
        trained = 4 * self.size.trained_parameters // (tensor * pipeline)
        gradients = trained // self._shards_from_stage(2)
        return self.weights + gradients + int(self.states * trained) // self._shards_from_stage(1) + self.gathered

    def room(self, free: int) -> float:
        """Return what a plan may spend on activations, out of the bytes that are `free` on the device."""
        return USABLE * (free - self.fixed)

    def activations(self, tokens: int, recompute: bool, savings: Savings = NO_SAVINGS) -> int:
        """Return the memory of a micro-batch of `tokens`, with or without activation checkpointing."""
        parts = self._measured(savings.tiles)
        return self._activations(parts, tokens, recompute, savings.offload and self.host_room > 0)

    def fits(self, tokens: int, recompute: bool, room: float, savings: Savings = NO_SAVINGS) -> bool:
        """Return whether those activations fit in `room`. Measuring takes up to seconds, so a clear case skips it."""
        is_clear = _AMPLE * self._activations(self._typical, tokens, False) <= room
        return is_clear or self.activations(tokens, recompute, savings) <= room

    def most_tokens(self, recompute: bool, room: float, savings: Savings = NO_SAVINGS) -> int:
        """Return a power of two that fits, so that small changes in free memory do not change how a run rounds."""
        sizes = (2**power for power in range(_MAX_TOKENS.bit_length()))
        return max((size for size in sizes if self.activations(size, recompute, savings) <= room), default=0)

    def offloaded(self, tokens: int) -> int:
        """Return the host memory that the checkpoints of a micro-batch take when they are offloaded."""
        return tokens * self.size.layers * self._measured(tiles=False).states // self.token_shards

    def choices_of_savings(self, tokens: int, offload: bool | Literal["auto"]) -> list[Savings]:
        """Return the savings that are possible under `train.activation_offload`, the cheapest in time first."""
        if offload != "auto":
            choices = [Savings(offload)]
        elif self.host_room and self.offloaded(tokens) <= self.host_room:
            choices = [NO_SAVINGS, Savings(offload=True)]
        else:
            choices = [NO_SAVINGS]
        return choices + [Savings(choice.offload, tiles=True) for choice in choices if self.may_tile]

    @property
    def token_shards(self) -> int:
        """Over how many ranks the tokens of a micro-batch are split between two layers."""
        tensor, _, context = self.layout.sizes
        return context * (tensor if self.layout.sequence_parallel else 1)

    @property
    def _typical(self) -> Activations:
        return self.size.typical_activations(self.itemsize, self.frozen_itemsize)

    def _measured(self, tiles: bool) -> Activations:
        options = {"exchanges": True} if self.expert_ranks > 1 else {}
        return self.measure(tiles=tiles, **options) or self._typical

    def _activations(self, parts: Activations, tokens: int, recompute: bool, offload: bool = False) -> int:
        size = self.size
        tensor, _, context = self.layout.sizes
        # Tensor parallelism splits a layer but for about four fp32 tensors of the model's width between its blocks.
        # Pipeline stages change nothing: the first has fewer layers, but as many more micro-batches in flight.
        between_shards = tensor if self.layout.sequence_parallel else 1

        def of_layers(memory: Bytes, layers: int, has_copies: bool = True) -> int:
            between = min(memory.per_token, layers * 4 * size.width * 4)
            per_token = between // between_shards + (memory.per_token - between) // tensor
            return tokens * per_token // context + (memory.constant // tensor // self.expert_ranks if has_copies else 0)

        # A layer's gradients are among what is gathered, and so are its matrices in half precision.
        counts_weights = not self.gathered

        # A step's half-precision copies of the weights are freed before the optimizer steps.
        copies = self.itemsize * (size.linear + size.tied_head) if self.copies_weights else 0
        if recompute:
            # With offloading, the checkpoint that backward needs next is on its way back while a layer runs.
            on_device = min(parts.states, parts.checkpoints) if offload else parts.checkpoints
            kept = tokens * on_device // self.token_shards
            temporary = of_layers(parts.largest_layer, 1, counts_weights)
            if self.expert_ranks > 1:  # One layer decides the peak, so uneven routing does not average out.
                temporary = int(_BUSIEST_LAYER * temporary)
        else:
            # In a sharded run without frozen weights, backward makes autocast's copies again, so none is kept.
            casts_again = (
                self.zero_stage > 0 or self.layout.processes > 1
            ) and size.trained_parameters == size.parameters
            kept = of_layers(parts.layers, size.layers, has_copies=not (casts_again or copies))
            temporary = of_layers(parts.temporary, 0, counts_weights)
        scores = size.index_scores * tokens * min(tokens, self.longest_sequence)
        temporary = max(temporary, int(_BYTES_PER_INDEX_SCORE * scores))
        logits = min(self.head_bytes, tokens * size.head // size.width * self.itemsize // tensor)
        kept += copies + tokens * self.tower_bytes
        # What follows the layers is gone before the backward pass reaches them.
        return kept + tokens * parts.before // context + max(tokens * parts.after // context + logits, temporary)

    def _shards_from_stage(self, stage: int) -> int:
        return self.replicas if self.zero_stage >= stage else 1


@dataclass(frozen=True)
class MemoryPlan:
    """The tokens in a micro-batch, whether activations are checkpointed, and the reason for that size.

    The `savings` apply to micro-batches of more than `long_tokens` tokens.
    """

    max_tokens: int
    recompute: bool
    reason: str
    savings: Savings = NO_SAVINGS
    long_tokens: int = 0


def plan_memory(
    footprint: Footprint,
    free: int,
    largest: int,
    ideal: int,
    tokens: int | Literal["auto"],
    recompute: bool | Literal["auto"],
    offload: bool | Literal["auto"] = "auto",
    least: int | None = None,
) -> MemoryPlan:
    """Settle whichever of `tokens`, `recompute` and `offload` is `auto`.

    Smaller micro-batches are tried before activation checkpointing, down to the `least` size.
    Offloading and tiles come last, and only for the micro-batches that do not fit without them.

    Args:
        footprint: The estimate.
        free: The bytes that are free on the device.
        largest: The number of tokens in the largest row.
        ideal: The micro-batch size, in tokens, beyond which a larger one gains no speed.
        tokens: The config's `train.dataloader.max_tokens`.
        recompute: The config's `train.activation_checkpointing`.
        offload: The config's `train.activation_offload`.
        least: The smallest micro-batch that is faster than checkpointing. The default is a quarter of `ideal`.
    """
    room = footprint.room(free)
    always = Savings(offload=offload is True)  # What every micro-batch uses, however short.

    if recompute == "auto":
        wanted = (least or ideal // 4) if tokens == "auto" else tokens
        recompute = always.offload or not footprint.fits(max(largest, wanted), False, room)
    reason = "as configured"
    if tokens == "auto":
        tokens = ideal
        while tokens > MIN_TOKENS and not footprint.fits(tokens, recompute, room, always):
            tokens //= 2
        reason = "more would gain nothing" if tokens == ideal else f"what {free / GIB:.1f} GiB of free memory allow"
    longest = max(largest, tokens)
    if not recompute or room <= 0 or footprint.fits(longest, True, room, always):
        return MemoryPlan(tokens, recompute, reason, always)
    choices = footprint.choices_of_savings(longest, offload)
    fitting = (choice for choice in choices if footprint.fits(longest, True, room, choice))
    return MemoryPlan(tokens, True, reason, next(fitting, choices[-1]), footprint.most_tokens(True, room, always))


def shortage(
    footprint: Footprint,
    free: int,
    largest: int,
    recompute: bool,
    savings: Savings = NO_SAVINGS,
    offload: bool | Literal["auto"] = "auto",
) -> str:
    """Return a message with the estimate, and with the settings under which the run would fit."""
    remedies = []
    for setting, changed, offloads in _remedies(footprint, recompute, free, largest, offload):
        if changed.fixed >= free:
            continue
        for choice in changed.choices_of_savings(largest, offloads):
            needed = changed.fixed + changed.activations(largest, True, choice)
            if needed <= free:
                remedies.append(f"{setting}: about {needed / GIB:.1f} GiB{_describe(changed, largest, choice)}")
                break
    activations = footprint.activations(largest, recompute, savings)
    offloaded = footprint.offloaded(largest)
    lacks_host = 0 < footprint.host_room < offloaded and not savings.offload
    return (
        f"By estimate it needs {(footprint.fixed + activations) / GIB:.1f} GiB a device, and {free / GIB:.1f} GiB are "
        f"free: {footprint.fixed / GIB:.1f} for weights, gradients and optimizer state, and {activations / GIB:.1f} "
        f"for the activations of the largest row, of {largest:,} tokens{_describe(footprint, largest, savings)}. "
        + (f"The host cannot spare {offloaded / GIB:.1f} GiB for train.activation_offload. " if lacks_host else "")
        + (f"These would fit:\n{bullets(remedies)}" if remedies else "Use a smaller model, or a lower max_length.")
    )


def _describe(footprint: Footprint, tokens: int, savings: Savings) -> str:
    parts = ["MLPs in tiles"] if savings.tiles else []
    if savings.offload:
        parts.append(f"{footprint.offloaded(tokens) / GIB:.1f} GiB of checkpoints in host memory")
    return f", with {' and '.join(parts)}" if parts else ""


def _remedies(
    now: Footprint, recompute: bool, free: int, largest: int, offload: bool | Literal["auto"]
) -> Iterator[tuple[str, Footprint, bool | Literal["auto"]]]:
    """Yield settings that save memory beside activation checkpointing, each with its footprint and its `offload`."""
    if offload is False and 0 < now.offloaded(largest) <= now.host_room:
        yield "train.activation_offload=true" + ("" if recompute else " train.activation_checkpointing=true"), now, True
    frozen = now
    lora = ""
    if not recompute:
        yield "train.activation_checkpointing=true", now, offload
    if now.size.trained_parameters == now.size.parameters:
        experts = now.size.experts and now.size.experts.with_lora(Lora().r)
        adapter = Lora().r * now.size.entries_per_rank + (experts.layers * experts.experts.trained if experts else 0)
        with_lora = replace(
            now.size,
            parameters=now.size.parameters + adapter,
            trained_parameters=adapter,
            experts=experts,
        )
        if now.may_quantize and now.states == 2:
            yield "train.optimizer.type=AdamW8bit", replace(now, states=_OPTIMIZER_STATES["AdamW8bit"]), offload
        frozen = replace(now, size=with_lora, frozen_itemsize=now.itemsize)
        lora = "model.lora={} "
        yield "model.lora={}", frozen, offload
    quantized = replace(frozen, quantization="nf4", quantizes_experts=True)
    if now.may_quantize and quantized.weights < frozen.weights:
        yield f"{lora}model.quantization=nf4", quantized, offload
    for setting, sharded in _shardings(now, free, largest):
        yield setting, sharded, offload


def _shardings(now: Footprint, free: int, largest: int) -> Iterator[tuple[str, Footprint]]:
    """Yield FSDP on the fewest devices on which it fits, with whole experts and with divided ones."""

    def fits(one: Footprint) -> bool:
        return one.fixed <= USABLE * free and one.fixed + one.activations(largest, True) <= USABLE * free

    fsdp = replace(now, zero_stage=3, layout=ParallelLayout(), is_fsdp=True)
    counts = [2**power for power in range(1, 11)]
    setting = "parallel.type=FullyShardedDataParallel {}on {} devices with this much free each"
    whole = next(filter(fits, (replace(fsdp, replicas=devices, expert_ranks=1) for devices in counts)), None)
    if whole is not None:
        undivided = "parallel.expert_parallel_size=1 " if now.expert_ranks > 1 else ""
        yield setting.format(undivided, whole.replicas), whole
    experts = now.size.experts
    if experts is None or not now.may_divide_experts or now.quantization is not None:
        return
    # The run's own number of devices need not be a power of two. Tokens travel least in the smallest group.
    layouts = (
        replace(fsdp, replicas=devices, expert_ranks=ranks, may_tile=False)
        for devices in sorted({*counts, now.replicas})
        for ranks in range(2, devices + 1)
        if devices % ranks == 0 and experts.count % ranks == 0
    )
    if (divided := next(filter(fits, layouts), None)) is not None:
        yield setting.format(f"parallel.expert_parallel_size={divided.expert_ranks} ", divided.replicas), divided
