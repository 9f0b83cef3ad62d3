"""A run's memory budget: the plan for its model, rows and device, and what to do when memory runs out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from framework.core.console import warn
from framework.core.errors import ConfigError, TrainingError
from framework.core.runtime import distributed
from framework.data import Batch
from framework.data.batch import LongPrefixes
from framework.engine.memory import USABLE, Footprint, MemoryPlan, plan_memory, shortage
from framework.engine.model_setup import ModelSetup
from framework.models.forward.activations import measure_activations
from framework.models.forward.recurrent import takes_fla
from framework.models.loading.size import ModelSize, as_trained
from framework.ops import head, head_cuda
from framework.ops.tree import TokenTree
from framework.parallel.section import parallel_section

_MAX_CEILING = 2**20


class MemoryBudget:
    """Holds the memory estimate as `footprint`, and the present choice of micro-batch size as `plan`.

    `ceiling` is the most tokens that fit, which a micro-batch may reach if its rows share a long prefix.

    Args:
        setup: The run's model and strategy.
        largest: The number of tokens in the largest row, which no micro-batch can split.
        ideal: The micro-batch size, in tokens, beyond which a larger one gains no speed.
    """

    def __init__(self, setup: ModelSetup, largest: int, ideal: int) -> None:
        cfg, runtime, source, traits = setup.cfg, setup.runtime, setup.source, setup.traits
        resident = setup.resident_bytes
        on_cpu = runtime.device.type == "cpu"
        model = as_trained(setup.model if source.trust_remote_code else source.meta_model, source.lora)
        has_fused_scans = takes_fla(runtime.device)
        self.footprint = Footprint(
            ModelSize.of(model, source.lora),
            itemsize=runtime.dtype.itemsize,
            frozen_itemsize=runtime.dtype.itemsize if setup.frozen_in_half_precision else 4,
            states=Footprint.states_of(cfg.train.optimizer),
            head_bytes=head.KEPT_BYTES if on_cpu else head.ACCELERATOR_KEPT_BYTES + head_cuda.RUN_BYTES,
            zero_stage=traits.zero_stage,
            replicas=distributed.world_size() // traits.layout.processes,
            layout=traits.layout,
            measure=cache(
                partial(measure_activations, model, runtime.dtype, setup.frozen_in_half_precision, has_fused_scans)
            ),
        )
        self.free, self.largest = min(distributed.gather(runtime.free_memory() + resident)), largest
        self._offloads = traits.offloads
        self._max_tokens, self._checkpointing = cfg.train.dataloader.max_tokens, cfg.train.activation_checkpointing
        self.plan = plan_memory(self.footprint, self.free, largest, ideal, self._max_tokens, self._checkpointing)
        self.ceiling = self._most_tokens_that_fit()
        inputs = self._max_tokens, self._checkpointing, runtime.device.type, distributed.world_size()
        # Checkpoints of format 1 hold this text, in which the parallel layout is spelt `Layout(...)`.
        self._setting = repr((*inputs, parallel_section(cfg))).replace("ParallelLayout(", "Layout(")

    @property
    def long_prefixes(self) -> LongPrefixes:
        """How far rows that share a long prefix may exceed the plan's micro-batch size together."""
        return LongPrefixes(self.ceiling, is_budget_firm=self._max_tokens != "auto")

    def require_room(self) -> None:
        """Refuse a model that does not fit. A user who sets both sizes may know better, and is only warned."""
        if self._offloads or self.footprint.fits(self.largest, self.plan.recompute, self.free - self.footprint.fixed):
            return
        if "auto" in (self._max_tokens, self._checkpointing):
            raise ConfigError(f"model.name_or_path: this model does not fit. {self._shortage()}")
        warn(f"this model may not fit. {self._shortage()}")

    def shrink(self, micro_batches: Sequence[Batch], step: int) -> None:
        """After memory has run out, halve the micro-batches or, if each is one row, checkpoint activations."""
        shared = [batch for batch in micro_batches if len(batch.examples) > 1]
        sizes = [sum(row.tokens for row in batch.examples) for batch in shared]
        trees = (TokenTree([sequence.input_ids for sequence in batch.sequences]) for batch in shared)
        largest_tree = max(map(len, trees), default=0)
        if self.plan.max_tokens < largest_tree <= self.ceiling:
            self.ceiling = largest_tree // 2
            remedy = f"in micro-batches of up to {max(self.ceiling, self.plan.max_tokens):,} tokens"
        elif sizes:
            self.ceiling = 0
            max_tokens = min(self.plan.max_tokens, max(sizes)) // 2
            self.plan = replace(self.plan, max_tokens=max_tokens, reason="after running out")
            remedy = f"in micro-batches of up to {max_tokens:,} tokens"
        elif self._checkpointing == "auto" and not self.plan.recompute:
            self.plan, remedy = replace(self.plan, recompute=True), "with activation checkpointing"
        else:
            raise self.exhausted(step)
        warn(f"step {step} ran out of memory, and is taken again {remedy}.")

    def exhausted(self, step: int) -> TrainingError:
        """Return the error for a step that cannot be made to fit."""
        return TrainingError(f"step {step} ran out of memory. {self._shortage()}")

    def state_dict(self) -> dict[str, Any]:
        plan = {"max_tokens": self.plan.max_tokens, "recompute": self.plan.recompute, "ceiling": self.ceiling}
        return {"setting": self._setting, **plan}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the saved plan if the settings are the same, so that a resumed run rounds as the first one did."""
        if state.get("setting") == self._setting:
            self.plan = MemoryPlan(state["max_tokens"], state["recompute"], "as before the checkpoint")
            self.ceiling = state.get("ceiling", 0)

    def _most_tokens_that_fit(self) -> int:
        """Return a power of two, so that small changes in free memory do not change how a run rounds."""
        room = USABLE * (self.free - self.footprint.fixed)
        sizes = (2**power for power in range(_MAX_CEILING.bit_length()))
        return max((size for size in sizes if self.footprint.activations(size, self.plan.recompute) <= room), default=0)

    def _shortage(self) -> str:
        return shortage(self.footprint, self.free, self.largest, self.plan.recompute)
