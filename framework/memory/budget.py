"""A run's memory budget: the plan for its model, rows and device, and what to do when memory runs out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from framework.config import RunConfig
from framework.core import ConfigError, TrainingError, warn
from framework.core.runtime import distributed
from framework.core.runtime.device import Runtime
from framework.data import Batch, TokenBudget
from framework.data.batch import MAX_TOKENS_PER_PREFIX_TOKEN
from framework.data.example import tree_size
from framework.memory.pace import busy_tokens
from framework.memory.plan import GIB, Footprint, MemoryPlan, Savings, plan_memory, shortage
from framework.models.forward.activation_checkpointing import LongBatches
from framework.parallel.strategy import StrategyTraits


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
        longest_sequence: A length that no sequence exceeds, if one is known that may be below `largest`.

    Attributes:
        plan: The present choice.
        ceiling: The size that a micro-batch may reach if its rows share a long prefix. It fits in memory.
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
        longest_sequence: int | None = None,
    ) -> None:
        footprint = replace(footprint, longest_sequence=min(largest, longest_sequence or largest))
        if cfg.parallel is not None and cfg.parallel.get("reshard_after_forward") is False:
            footprint = replace(footprint, reshards=False)
        self.footprint = footprint
        self.free = min(distributed.gather(free))
        self.largest = largest
        self._offloads = traits.offloads
        self._train = cfg.train
        self._settings = plan_settings(cfg.to_dict(), runtime.device.type, distributed.world_size())
        self._least = ideal // 4
        if runtime.device.type != "cpu":
            busy = min(distributed.gather(busy_tokens(footprint.size, runtime)))
            ideal = max(ideal, busy)
            if not traits.shards:  # Otherwise each micro-batch also pays for gathering the weights.
                self._least = min(self._least, busy)
        # Machines of unequal size would offer different choices.
        shard_sizes = traits.shard_sizes if len(set(distributed.gather(traits.shard_sizes))) == 1 else ()
        self._chooses_shard_size = len(shard_sizes) > 1
        if shard_sizes:
            # Take the first size that has room for the plan that the last and largest would allow.
            choices = [replace(footprint, replicas=size) for size in shard_sizes]
            best = self._plan_for(choices[-1], ideal)
            self.footprint = next((choice for choice in choices if self._has_room(choice, best)), choices[-1])
        self.plan = self._plan_for(self.footprint, ideal)
        # An adapter's matrices are too small to gain from a copy, and a sharded run has no room for a whole model.
        is_whole = footprint.size.trained_parameters == footprint.size.parameters and not traits.shards
        self._may_copy_weights = is_whole and runtime.precision != "fp32"
        self._copy_weights_if_they_fit()
        always = Savings(offload=cfg.train.activation_offload is True)
        room = self.footprint.room(self.free)
        # No micro-batch grows beyond this, and a model for which it clearly fits need not be measured.
        self.ceiling = MAX_TOKENS_PER_PREFIX_TOKEN * largest
        if not self.footprint.fits(self.ceiling, self.plan.recompute, room, always):
            self.ceiling = self.footprint.most_tokens(self.plan.recompute, room, always)

    def token_budget(self, max_tokens: int | None = None) -> TokenBudget:
        """Return the size of a micro-batch: the plan's, unless `max_tokens` is given."""
        max_tokens = self.plan.max_tokens if max_tokens is None else max_tokens
        return TokenBudget(max_tokens, self.ceiling, is_firm=self._train.dataloader.max_tokens != "auto")

    @property
    def long_batches(self) -> LongBatches:
        """Above how many of a rank's tokens the layers offload their checkpoints, and run in tiles."""
        limit = self.plan.long_tokens // self.footprint.token_shards
        offload_above = 0 if self._train.activation_offload is True else limit
        offload, tiles = self.plan.savings
        return LongBatches(offload_above if offload else math.inf, limit if tiles else math.inf)

    def require_room(self) -> None:
        """Refuse a model that does not fit. A user who sets both sizes may know better, and is only warned."""
        host_room = self.footprint.host_room
        if self.plan.savings.offload and 0 < host_room < (needed := self.footprint.offloaded(self.largest)):
            warn(
                f"train.activation_offload: the largest row needs {needed / GIB:.1f} GiB of host memory, which has "
                f"{host_room / GIB:.1f} GiB to spare. If the process is killed, lower max_length."
            )
        room = self.free - self.footprint.fixed
        if self._offloads or self.footprint.fits(self.largest, self.plan.recompute, room, self.plan.savings):
            return
        if "auto" in (self._train.dataloader.max_tokens, self._train.activation_checkpointing):
            raise ConfigError(f"model.name_or_path: this model does not fit. {self._shortage()}")
        warn(f"this model may not fit. {self._shortage()}")

    def shrink(self, micro_batches: Sequence[Batch], step: int) -> None:
        """After memory has run out, halve the micro-batches or, if each is one row, checkpoint, offload and tile."""
        shared = [batch for batch in micro_batches if len(batch.examples) > 1]
        sizes = [sum(row.tokens for row in batch.examples) for batch in shared]
        largest_tree = max((tree_size(batch.sequences) for batch in shared), default=0)
        if self.footprint.copies_weights:
            self.footprint = replace(self.footprint, copies_weights=False)
            remedy = "without copies of the weights"
        elif self.plan.max_tokens < largest_tree <= self.ceiling:
            self.ceiling = largest_tree // 2
            remedy = f"in micro-batches of up to {max(self.ceiling, self.plan.max_tokens):,} tokens"
        elif sizes:
            self.ceiling = 0
            max_tokens = min(self.plan.max_tokens, max(sizes)) // 2
            self.plan = replace(self.plan, max_tokens=max_tokens, reason="after running out")
            remedy = f"in micro-batches of up to {max_tokens:,} tokens"
        elif self._train.activation_checkpointing == "auto" and not self.plan.recompute:
            self.plan = replace(self.plan, recompute=True)
            remedy = "with activation checkpointing"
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
        """Return the plan as JSON values, with the settings under which it holds."""
        return {
            "settings": self._settings,
            "shard_size": self.footprint.replicas,
            "max_tokens": self.plan.max_tokens,
            "recompute": self.plan.recompute,
            "ceiling": self.ceiling,
            "offload": self.plan.savings.offload,
            "tiles": self.plan.savings.tiles,
            "long_tokens": self.plan.long_tokens,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the saved plan if the settings are the same, so that a resumed run rounds as the first one did."""
        if state.get("settings") == self._settings:
            self.plan = MemoryPlan(
                max_tokens=state["max_tokens"],
                recompute=state["recompute"],
                reason="as before the checkpoint",
                savings=Savings(state["offload"], state["tiles"]),
                long_tokens=state["long_tokens"],
            )
            self.ceiling = state["ceiling"]
            if self._chooses_shard_size:
                self.footprint = replace(self.footprint, replicas=state["shard_size"])
            self._copy_weights_if_they_fit()

    def _plan_for(self, footprint: Footprint, ideal: int) -> MemoryPlan:
        return plan_memory(
            footprint,
            self.free,
            self.largest,
            ideal,
            tokens=self._train.dataloader.max_tokens,
            recompute=self._train.activation_checkpointing,
            offload=self._train.activation_offload,
            least=self._least,
        )

    def _has_room(self, footprint: Footprint, plan: MemoryPlan) -> bool:
        return footprint.fits(
            max(self.largest, plan.max_tokens), plan.recompute, footprint.room(self.free), plan.savings
        )

    def _copy_weights_if_they_fit(self) -> None:
        """Copies come last in the plan, since they save less time than larger micro-batches. They change no result."""
        if self._may_copy_weights:
            fits = self._has_room(replace(self.footprint, copies_weights=True), self.plan)
            self.footprint = replace(self.footprint, copies_weights=fits)

    def _further_savings(self) -> Savings | None:
        """Return the cheapest choice that adds to the plan's savings, or None if there is none."""
        now = self.plan.savings
        for choice in self.footprint.choices_of_savings(self.largest, self._train.activation_offload):
            if choice != now and choice.offload >= now.offload and choice.tiles >= now.tiles:
                return choice
        return None

    def _shortage(self) -> str:
        return shortage(
            self.footprint,
            self.free,
            self.largest,
            self.plan.recompute,
            self.plan.savings,
            self._train.activation_offload,
        )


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
