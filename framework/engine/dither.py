"""Keeps the trained weights dithered while they are updated (`models/half_precision.py` says why)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from framework.core import Model, Precision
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

    def __init__(self, strategy: Strategy, model: Model, rounding: Rounding) -> None:
        self.strategy = strategy
        self.model = model
        self.names = rounding.names
        self.dtype = DTYPES[rounding.dither] if rounding.dither else None
        # Some entries of each weight as the last update left them. It is None while the weights have no dither.
        self._watched: Tensor | None = None
        self._step = 0

    def ensure(self) -> None:
        """Make the weights ready for an update, or for a checkpoint."""
        dtype = self.dtype
        if dtype is None or self._watched is not None:
            self.repair()
            return

        def first_dither(weight: Tensor, name: str) -> Tensor:
            return dithered(weight if hides_updates(weight, dtype) else weight.to(dtype), dtype, name)

        self._rewrite(self.names, first_dither)
        self.watch(self._step)

    def repair(self) -> None:
        """Dither again those weights that a hook or a program has loaded or averaged since the last update."""
        dtype = self.dtype
        if dtype is None or self._watched is None:
            return

        def dither_again(weight: Tensor, name: str) -> Tensor | None:
            # A part of the first noise may be left, so this must be another.
            is_bare = clusters_at_grid(sample_of(weight), dtype)
            return dithered(weight, dtype, f"{name} {self._step}") if is_bare else None

        entries = spaced_entries(self.strategy, self.names)
        differs_by_rank = distributed.gather((entries != self._watched).any(1).tolist())
        if changed := [name for name, *ranks in zip(self.names, *differs_by_rank, strict=True) if any(ranks)]:
            self._rewrite(changed, dither_again)
            self.watch(self._step)

    def watch(self, step: int) -> None:
        """Note the weights as the update of `step` has left them."""
        self._step = step
        if self.dtype is not None:
            self._watched = spaced_entries(self.strategy, self.names)

    def adopt(self, saved: Precision | None, step: int) -> None:
        """Take over the weights of a checkpoint after `step` steps, which has the dither of `saved` or none."""
        saved_dtype = DTYPES[saved] if saved else None

        def change_dither(weight: Tensor, name: str) -> Tensor:
            bare = weight.to(saved_dtype).float() if saved_dtype else weight
            return dithered(bare, self.dtype, name) if self.dtype else bare

        if saved_dtype != self.dtype:
            self._rewrite(self.names, change_dither)
        self.watch(step - 1)

    def remove(self, exported: torch.dtype) -> None:
        """Leave an unsharded model, which a program may go on to save, with the values of an export in `exported`."""
        if self._watched is not None and not self.strategy.shards:
            self.repair()
            self._rewrite(self.names, lambda weight, name: round_keeping_updates(weight.to(self.dtype), exported, name))
            self._watched = None

    @torch.no_grad()
    def _rewrite(self, names: Sequence[str], change: Callable[[Tensor, str], Tensor | None]) -> None:
        """Give `change` each whole weight with its plain name, and write back what it returns, if anything."""
        state = self.strategy.state(self.model)
        for name in names:
            if (changed := change(state.read(name), plain_name(name))) is not None:
                state.write(name, changed)


@torch.no_grad()
def spaced_entries(strategy: Strategy, names: Sequence[str]) -> Tensor:
    """Return evenly spaced entries of this rank's shard of each named weight, as (weights, entries)."""
    held = strategy.held()
    zeros = torch.zeros(_WATCHED_ENTRIES, device=strategy.packed.runtime.device)
    rows = []
    for name in names:
        weight = held.get(name, zeros)
        shard = distributed.local_shard(getattr(weight, "ds_tensor", weight)).flatten()
        spacing = len(shard) // _WATCHED_ENTRIES
        is_watchable = spacing > 0 and shard.device == zeros.device
        rows.append(shard[::spacing][:_WATCHED_ENTRIES] if is_watchable else zeros)
    return torch.stack(rows or [zeros])
