"""Keeps the trained weights dithered while they are updated (`models/half_precision.py` says why)."""

from typing import Any

import torch
from torch import Tensor

from framework.core.precision import Precision
from framework.core.runtime import distributed
from framework.core.runtime.device import DTYPES
from framework.engine.small_updates import Rounding
from framework.models.half_precision import hides_updates
from framework.models.lora import plain_name
from framework.ops.rounding import clusters_at_grid, dithered, round_keeping_updates, sample_of
from framework.parallel import Strategy

_WATCHED_ENTRIES = 8


class Dither:
    """Adds the dither before the first update, puts it back where other code has overwritten it, and removes it.

    It reads and writes whole tensors through the strategy, one at a time. All ranks make the same calls.

    Args:
        strategy: The strategy that holds the weights.
        model: The transformers or peft model inside it.
        rounding: Which weights are dithered, and for which precision.
    """

    def __init__(self, strategy: Strategy, model: Any, rounding: Rounding) -> None:
        self.strategy = strategy
        self.model = model
        self.names = rounding.names
        self.dtype = DTYPES[rounding.dither] if rounding.dither else None
        # Some entries of each weight as the last update left them. It is None while the weights have no dither.
        self._watched: Tensor | None = None
        self._step = 0

    @torch.no_grad()
    def ensure(self) -> None:
        """Make the weights ready for an update, or for a checkpoint."""
        if self.dtype is None or self._watched is not None:
            self.repair()
            return
        state = self.strategy.state(self.model)
        for name in self.names:
            weight = state.read(name)
            if not hides_updates(weight, self.dtype):
                weight = weight.to(self.dtype)
            state.write(name, dithered(weight, self.dtype, plain_name(name)))
        self.watch(self._step)

    @torch.no_grad()
    def repair(self) -> None:
        """Dither again those weights that a hook or a program has loaded or averaged since the last update."""
        if self.dtype is None or self._watched is None:
            return
        differs = (self._entries() != self._watched).any(1).tolist()
        changed = [name for name, *ranks in zip(self.names, *distributed.gather(differs), strict=True) if any(ranks)]
        if not changed:
            return
        state = self.strategy.state(self.model)
        for name in changed:
            weight = state.read(name)
            if clusters_at_grid(sample_of(weight), self.dtype):
                # A part of the first noise may be left, so this must be another.
                state.write(name, dithered(weight, self.dtype, f"{plain_name(name)} {self._step}"))
        self.watch(self._step)

    def watch(self, step: int) -> None:
        """Note the weights as the update of `step` has left them."""
        self._step = step
        if self.dtype is not None:
            self._watched = self._entries()

    @torch.no_grad()
    def adopt(self, saved: Precision | None, step: int) -> None:
        """Take over the weights of a checkpoint after `step` steps, which has the dither of `saved` or none."""
        saved_dtype = DTYPES[saved] if saved else None
        if saved_dtype != self.dtype:
            state = self.strategy.state(self.model)
            for name in self.names:
                weight = state.read(name)
                if saved_dtype is not None:
                    weight = weight.to(saved_dtype).float()
                if self.dtype is not None:
                    weight = dithered(weight, self.dtype, plain_name(name))
                state.write(name, weight)
        self.watch(step - 1)

    @torch.no_grad()
    def remove(self, exported: torch.dtype) -> None:
        """Leave an unsharded model, which a program may go on to save, with the values of an export in `exported`."""
        if self.dtype is None or self._watched is None or self.strategy.shards:
            return
        self.repair()
        state = self.strategy.state(self.model)
        for name in self.names:
            weight = state.read(name).to(self.dtype)
            state.write(name, round_keeping_updates(weight, exported, plain_name(name)))
        self._watched = None

    @torch.no_grad()
    def _entries(self) -> Tensor:
        """Return evenly spaced entries of this rank's shard of each weight, as (weights, entries)."""
        held = self.strategy.held()
        zeros = torch.zeros(_WATCHED_ENTRIES, device=self.strategy.packed.runtime.device)
        rows = []
        for name in self.names:
            weight = held.get(name, zeros)
            shard = distributed.local_shard(getattr(weight, "ds_tensor", weight)).flatten()
            spacing = len(shard) // _WATCHED_ENTRIES
            is_watchable = spacing > 0 and shard.device == zeros.device
            rows.append(shard[::spacing][:_WATCHED_ENTRIES] if is_watchable else zeros)
        return torch.stack(rows)
