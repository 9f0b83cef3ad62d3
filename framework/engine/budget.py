"""A run's memory budget: what `memory.py` plans for its config, its rows and its device."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from framework.core.config import Config
from framework.core.console import warn
from framework.core.errors import ConfigError, TrainingError
from framework.core.runtime import distributed
from framework.core.runtime.device import Runtime
from framework.data import Batch
from framework.engine.memory import Footprint, MemoryPlan, plan_memory, shortage
from framework.models.loading.size import ModelSize
from framework.ops import head, head_cuda
from framework.parallel import ParallelLayout
from framework.parallel.section import parallel_section
from framework.parallel.zero_config import zero_config


class MemoryBudget:
    """`resident` is what the model takes of the device already. `largest` and `ideal` count tokens."""

    def __init__(
        self,
        cfg: Config,
        runtime: Runtime,
        size: ModelSize,
        frozen_in_half_precision: bool,
        resident: int,
        largest: int,
        ideal: int,
    ) -> None:
        section = parallel_section(cfg)
        layout, stage = section.get("layout", ParallelLayout()), 3 * (section["type"] == "FullyShardedDataParallel")
        self._offloads = False
        if section["type"] == "DeepSpeed":
            zero = zero_config(section["stage"], section["config"])[0]["zero_optimization"]
            stage, self._offloads = zero["stage"], any(key.startswith("offload") for key in zero)
        self.footprint = Footprint(
            size,
            itemsize=runtime.dtype.itemsize,
            frozen_itemsize=runtime.dtype.itemsize if frozen_in_half_precision else 4,
            states=Footprint.states_of(cfg.train.optimizer),
            head_bytes=head.KEPT_BYTES
            if runtime.device.type == "cpu"
            else head.ACCELERATOR_KEPT_BYTES + head_cuda.RUN_BYTES,
            zero_stage=stage,
            replicas=distributed.world_size() // layout.processes,
            layout=layout,
        )
        self.free, self.largest = min(distributed.gather(runtime.free_memory() + resident)), largest
        self._asked = cfg.train.dataloader.max_tokens, cfg.train.activation_checkpointing
        self._setting = repr((*self._asked, runtime.device.type, distributed.world_size(), section))
        self.plan = plan_memory(self.footprint, self.free, largest, ideal, *self._asked)

    def require_room(self) -> None:
        """Whoever sets both the size of micro-batches and checkpointing may know better than the estimate."""
        needed = self.footprint.fixed + self.footprint.activations(self.largest, self.plan.recompute)
        if needed > self.free and not self._offloads:
            if "auto" in self._asked:
                raise ConfigError(f"model.name_or_path: this model does not fit. {self._shortage()}")
            warn(f"this model may not fit. {self._shortage()}")

    def shrink(self, micro_batches: Sequence[Batch], step: int) -> None:
        """After running out of memory, plan smaller micro-batches or, if each is one row, to recompute."""
        sizes = [sum(row.tokens for row in batch.examples) for batch in micro_batches if len(batch.examples) > 1]
        if sizes:
            self.plan = replace(
                self.plan, max_tokens=min(self.plan.max_tokens, max(sizes)) // 2, reason="after running out"
            )
            remedy = f"in micro-batches of up to {self.plan.max_tokens:,} tokens"
        elif self._asked[1] == "auto" and not self.plan.recompute:
            self.plan, remedy = replace(self.plan, recompute=True), "with activation checkpointing"
        else:
            raise self.exhausted(step)
        warn(f"step {step} ran out of memory, and is taken again {remedy}.")

    def exhausted(self, step: int) -> TrainingError:
        return TrainingError(f"step {step} ran out of memory. {self._shortage()}")

    def state_dict(self) -> dict[str, Any]:
        return {"setting": self._setting, "max_tokens": self.plan.max_tokens, "recompute": self.plan.recompute}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The same command gets the same micro-batches, and so the same rounding, whatever memory is free by now."""
        if state.get("setting") == self._setting:
            self.plan = MemoryPlan(state["max_tokens"], state["recompute"], "as before the checkpoint")

    def _shortage(self) -> str:
        return shortage(self.footprint, self.free, self.largest, self.plan.recompute)
