"""A run's memory budget: the plan for its model, rows and device, and what to do when memory runs out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from framework.config.schema import RunConfig
from framework.core.console import warn
from framework.core.errors import ConfigError, TrainingError
from framework.core.runtime import distributed
from framework.core.runtime.device import Runtime
from framework.data import Batch
from framework.data.batch import TokenBudget
from framework.data.example import tree_size
from framework.memory.pace import busy_tokens
from framework.memory.plan import GIB, USABLE, Footprint, MemoryPlan, Savings, plan_memory, shortage
from framework.models.forward.activation_checkpointing import LongBatches
from framework.parallel.section import StrategyTraits


class MemoryBudget:
    """Chooses the size of micro-batches and the savings with which a run fits its device, and shrinks them if not.

    Args:
        cfg: The run's config.
        runtime: The device and the precision.
        traits: Those of the configured strategy.
        footprint: The estimate of the model's memory.
        free: The bytes that this rank's device has for the model.
        largest: The number of tokens in the largest row, which no micro-batch can split.
        ideal: The micro-batch size, in tokens, beyond which a larger one gains no speed. A small model on a fast card
            gets more.

    Attributes:
        plan: The present choice.
        ceiling: The most tokens that fit, which a micro-batch may reach if its rows share a long prefix.
    """

    def __init__(
        self,
        cfg: RunConfig,
        runtime: Runtime,
        traits: StrategyTraits,
        footprint: Footprint,
        free: int,
        largest: int,
        ideal: int,
    ) -> None:
        self.footprint = footprint
        self.free = min(distributed.gather(free))
        self.largest = largest
        self._offloads = traits.offloads
        self._max_tokens = cfg.train.dataloader.max_tokens
        self._checkpointing = cfg.train.activation_checkpointing
        self._activation_offload = cfg.train.activation_offload
        self._settings = plan_settings(cfg.to_dict(), runtime.device.type, distributed.world_size())
        self._least = ideal // 4
        if runtime.device.type != "cpu":
            busy = min(distributed.gather(busy_tokens(footprint.size, runtime)))
            ideal = max(ideal, busy)
            if not traits.shards:  # Otherwise each micro-batch also pays for gathering the weights.
                self._least = min(self._least, busy)
        # Machines of unequal size would offer different choices.
        shard_sizes = traits.shard_sizes if len(set(distributed.gather(traits.shard_sizes))) == 1 else ()
        self._choose_shard_size(shard_sizes, ideal)
        self.plan = self._plan_for(self.footprint, ideal)
        # An adapter's matrices are too small to gain from a copy, and a sharded run has no room for a whole model.
        is_whole = footprint.size.trained == footprint.size.parameters and not traits.shards
        self._may_copy_weights = is_whole and runtime.precision != "fp32"
        self._copy_weights_if_they_fit()
        self.ceiling = self._most_tokens_that_fit()

    def token_budget(self, max_tokens: int | None = None) -> TokenBudget:
        """Return the size of a micro-batch: the plan's, unless `max_tokens` is given."""
        max_tokens = self.plan.max_tokens if max_tokens is None else max_tokens
        return TokenBudget(max_tokens, self.ceiling, is_firm=self._max_tokens != "auto")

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
        largest_tree = max((tree_size(batch.sequences) for batch in shared), default=0)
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
        return {"settings": self._settings, "shard_size": self.footprint.replicas, **plan}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the saved plan if the settings are the same, so that a resumed run rounds as the first one did."""
        if state.get("settings") == self._settings:
            savings = Savings(state["offload"], state["tiles"])
            reason = "as before the checkpoint"
            self.plan = MemoryPlan(state["max_tokens"], state["recompute"], reason, savings, state["long_tokens"])
            self.ceiling = state["ceiling"]
            if self._chooses_shard_size:
                self.footprint = replace(self.footprint, replicas=state["shard_size"])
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


def plan_settings(config: Mapping[str, Any], device_type: str, world_size: int) -> dict[str, Any]:
    """Return, as JSON values, all that a saved plan depends on. `config` is a run's config as a checkpoint holds it."""
    train = config["train"]
    return {
        "max_tokens": train["dataloader"]["max_tokens"],
        "activation_checkpointing": train["activation_checkpointing"],
        "activation_offload": train["activation_offload"],
        "parallel": config["parallel"],
        "megatron": config["megatron"],
        "device": device_type,
        "world_size": world_size,
    }
