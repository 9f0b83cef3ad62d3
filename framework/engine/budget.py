"""A run's memory budget: the plan for its model, rows and device, and what to do when memory runs out."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from framework.core.console import warn
from framework.core.errors import ConfigError, TrainingError
from framework.core.runtime import distributed
from framework.core.runtime.host_memory import free_host_memory
from framework.data import Batch
from framework.data.batch import LongPrefixes
from framework.engine.memory import GIB, USABLE, Footprint, MemoryPlan, Savings, plan_memory, shortage
from framework.engine.model_setup import ModelSetup
from framework.engine.pace import busy_tokens
from framework.models.forward.activation_checkpointing import LongBatches
from framework.models.forward.activations import measure_activations
from framework.models.forward.generation_memory import GenerationMemory
from framework.models.forward.recurrent import has_fused_scans
from framework.models.loading.mapped import store_frozen_in_half_precision
from framework.models.loading.size import ModelSize, as_trained
from framework.ops import head, head_cuda
from framework.ops.tree import TokenTree
from framework.parallel.section import parallel_section

# Pinned memory cannot be swapped out, so offloaded checkpoints leave the rest to the data and the page cache.
_HOST_SHARE = 0.8


class MemoryBudget:
    """Holds the memory estimate as `footprint`, and the present choice of micro-batch size as `plan`.

    `ceiling` is the most tokens that fit, which a micro-batch may reach if its rows share a long prefix.
    `generation` is the estimate for generating answers.

    Args:
        setup: The run's model and strategy.
        largest: The number of tokens in the largest row, which no micro-batch can split.
        ideal: The micro-batch size, in tokens, beyond which a larger one gains no speed. A small model on a fast card
            gets more.
        uses_dropout: Whether the model's dropout is on in training.
        reserved: The bytes that other models will take on each device.
    """

    def __init__(
        self, setup: ModelSetup, largest: int, ideal: int, uses_dropout: bool = False, reserved: int = 0
    ) -> None:
        cfg, runtime, source, traits = setup.cfg, setup.runtime, setup.source, setup.traits
        resident = setup.resident_bytes
        on_cpu = runtime.device.type == "cpu"
        model = as_trained(
            setup.model if source.trust_remote_code else source.meta_model, source.new_adapter or source.lora
        )
        how = runtime.dtype, setup.frozen_in_half_precision, has_fused_scans(model, runtime.device), uses_dropout
        self.footprint = Footprint(
            ModelSize.of(model, source.lora),
            itemsize=runtime.dtype.itemsize,
            frozen_itemsize=runtime.dtype.itemsize if setup.frozen_in_half_precision else 4,
            states=Footprint.states_of(cfg.train.optimizer),
            head_bytes=head.KEPT_BYTES if on_cpu else head.ACCELERATOR_KEPT_BYTES + head_cuda.RUN_BYTES,
            host_room=host_room(runtime.device.type),
            may_tile=traits.supports_tiles,
            zero_stage=traits.zero_stage,
            replicas=distributed.world_size() // traits.layout.processes,
            layout=traits.layout,
            quantization=source.frozen_format,
            quantizes_experts=source.quantization is not None,
            may_quantize=traits.supports_quantization,
            measure=cache(partial(measure_activations, model, *how)),
        )
        mark = partial(store_frozen_in_half_precision, dtype=runtime.dtype) if setup.frozen_in_half_precision else None
        self.generation = GenerationMemory(model, runtime.dtype, mark)
        self.free, self.largest = min(distributed.gather(runtime.free_memory() + resident - reserved)), largest
        self._offloads = traits.offloads
        self._max_tokens, self._checkpointing = cfg.train.dataloader.max_tokens, cfg.train.activation_checkpointing
        self._activation_offload = cfg.train.activation_offload
        self._least = ideal // 4
        if not on_cpu:
            busy = min(distributed.gather(busy_tokens(self.footprint.size, runtime)))
            ideal = max(ideal, busy)
            if not traits.shards:  # Otherwise each micro-batch also pays for gathering the weights.
                self._least = min(self._least, busy)
        # Machines of unequal size would offer different choices.
        shard_sizes = traits.shard_sizes if len(set(distributed.gather(traits.shard_sizes))) == 1 else ()
        self._choose_shard_size(shard_sizes, ideal)
        self.plan = self._plan_for(self.footprint, ideal)
        # An adapter's matrices are too small to gain from a copy, and a sharded run has no room for a whole model.
        is_whole = self.footprint.size.trained == self.footprint.size.parameters and not traits.shards
        self._may_copy_weights = is_whole and runtime.precision != "fp32"
        self._copy_weights_if_they_fit()
        self.ceiling = self._most_tokens_that_fit()
        inputs = self._max_tokens, self._checkpointing, runtime.device.type, distributed.world_size()
        # Checkpoints of format 1 hold this text, in which the parallel layout is spelt `Layout(...)`.
        self._setting = repr((*inputs, parallel_section(cfg))).replace("ParallelLayout(", "Layout(")
        if self._activation_offload != "auto":
            self._setting += f" activation_offload={self._activation_offload}"

    @property
    def long_prefixes(self) -> LongPrefixes:
        """How far rows that share a long prefix may exceed the plan's micro-batch size together."""
        return LongPrefixes(self.ceiling, is_budget_firm=self._max_tokens != "auto")

    @property
    def long_batches(self) -> LongBatches:
        """Above how many of a rank's tokens the layers offload their checkpoints, and run in tiles."""
        limit, (offload, tiles) = self.plan.long_tokens // self.footprint.token_shards, self.plan.savings
        offload_above = 0 if self._activation_offload is True else limit
        return LongBatches(offload_above if offload else math.inf, limit if tiles else math.inf)

    def require_room(self) -> None:
        """Refuse a model that does not fit. A user who sets both sizes may know better, and is only warned."""
        footprint, plan = self.footprint, self.plan
        if plan.savings.offload and 0 < footprint.host_room < (needed := footprint.offloaded(self.largest)):
            warn(
                f"train.activation_offload: the largest row needs {needed / GIB:.1f} GiB of host memory, which has "
                f"{footprint.host_room / GIB:.1f} GiB to spare. If the process is killed, lower max_length."
            )
        if self._offloads or footprint.fits(self.largest, plan.recompute, self.free - footprint.fixed, plan.savings):
            return
        if "auto" in (self._max_tokens, self._checkpointing):
            raise ConfigError(f"model.name_or_path: this model does not fit. {self._shortage()}")
        warn(f"this model may not fit. {self._shortage()}")

    def shrink(self, micro_batches: Sequence[Batch], step: int) -> None:
        """After memory has run out, halve the micro-batches or, if each is one row, checkpoint, offload and tile."""
        shared = [batch for batch in micro_batches if len(batch.examples) > 1]
        sizes = [sum(row.tokens for row in batch.examples) for batch in shared]
        trees = (TokenTree([sequence.input_ids for sequence in batch.sequences]) for batch in shared)
        largest_tree = max(map(len, trees), default=0)
        if self.footprint.copies_weights:
            self.footprint, remedy = replace(self.footprint, copies_weights=False), "without copies of the weights"
        elif self.plan.max_tokens < largest_tree <= self.ceiling:
            self.ceiling = largest_tree // 2
            remedy = f"in micro-batches of up to {max(self.ceiling, self.plan.max_tokens):,} tokens"
        elif sizes:
            self.ceiling = 0
            max_tokens = min(self.plan.max_tokens, max(sizes)) // 2
            self.plan = replace(self.plan, max_tokens=max_tokens, reason="after running out")
            remedy = f"in micro-batches of up to {max_tokens:,} tokens"
        elif self._checkpointing == "auto" and not self.plan.recompute:
            self.plan, remedy = replace(self.plan, recompute=True), "with activation checkpointing"
        elif self.plan.recompute and (savings := self._further_savings()) is not None:
            failed = max((row.tokens for batch in micro_batches for row in batch.examples), default=0)
            limit = min(failed // 2, self.plan.long_tokens or failed)
            self.plan = replace(self.plan, savings=savings, long_tokens=limit)
            remedy = "with MLPs in tiles" if savings.tiles else "with checkpoints in host memory"
        else:
            raise self.exhausted(step)
        warn(f"step {step} ran out of memory, and is taken again {remedy}.")

    def exhausted(self, step: int) -> TrainingError:
        """Return the error for a step that cannot be made to fit."""
        return TrainingError(f"step {step} ran out of memory. {self._shortage()}")

    def state_dict(self) -> dict[str, Any]:
        plan = {"max_tokens": self.plan.max_tokens, "recompute": self.plan.recompute, "ceiling": self.ceiling}
        plan |= {**self.plan.savings._asdict(), "long_tokens": self.plan.long_tokens}
        return {"setting": self._setting, "shard_size": self.footprint.replicas, **plan}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the saved plan if the settings are the same, so that a resumed run rounds as the first one did."""
        if state.get("setting") == self._setting:
            savings = Savings(state.get("offload", False), state.get("tiles", False))
            reason, long_tokens = "as before the checkpoint", state.get("long_tokens", 0)
            self.plan = MemoryPlan(state["max_tokens"], state["recompute"], reason, savings, long_tokens)
            self.ceiling = state.get("ceiling", 0)
            if self._chooses_shard_size:
                self.footprint = replace(self.footprint, replicas=state.get("shard_size", distributed.world_size()))
            self._copy_weights_if_they_fit()

    def _plan_for(self, footprint: Footprint, ideal: int) -> MemoryPlan:
        settings = self._max_tokens, self._checkpointing, self._activation_offload
        return plan_memory(footprint, self.free, self.largest, ideal, *settings, least=self._least)

    def _has_room(self, footprint: Footprint, plan: MemoryPlan) -> bool:
        room = USABLE * (self.free - footprint.fixed)
        return footprint.fits(max(self.largest, plan.max_tokens), plan.recompute, room, plan.savings)

    def _choose_shard_size(self, sizes: Sequence[int], ideal: int) -> None:
        """Take the first of `sizes` that has room for the plan that the last and largest would allow."""
        self._chooses_shard_size = len(sizes) > 1
        if sizes:
            choices = [replace(self.footprint, replicas=size) for size in sizes]
            plan = self._plan_for(choices[-1], ideal)
            self.footprint = next((choice for choice in choices if self._has_room(choice, plan)), choices[-1])

    def _copy_weights_if_they_fit(self) -> None:
        """They come last, since they save less time than larger micro-batches do. They change no result."""
        with_copies = replace(self.footprint, copies_weights=self._may_copy_weights)
        fits = self._may_copy_weights and self._has_room(with_copies, self.plan)
        self.footprint = replace(self.footprint, copies_weights=fits)

    def _most_tokens_that_fit(self) -> int:
        room = USABLE * (self.free - self.footprint.fixed)
        return self.footprint.most_tokens(self.plan.recompute, room, Savings(offload=self._activation_offload is True))

    def _further_savings(self) -> Savings | None:
        """Return the cheapest choice that adds to the plan's savings, or None if there is none."""
        now, choices = self.plan.savings, self.footprint.choices_of_savings(self.largest, self._activation_offload)
        return next(
            (new for new in choices if new != now and new.offload >= now.offload and new.tiles >= now.tiles), None
        )

    def _shortage(self) -> str:
        plan = self.plan
        return shortage(self.footprint, self.free, self.largest, plan.recompute, plan.savings, self._activation_offload)


def host_room(device_type: str) -> float:
    """Return the host memory that each rank's offloaded checkpoints may take. All ranks call it together."""
    if device_type == "cpu":
        return 0
    return min(distributed.gather(_HOST_SHARE * free_host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
