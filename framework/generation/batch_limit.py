"""`BatchLimit`, which repeats a batch of generation in smaller parts if memory runs out."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from framework.core import TrainingError, warn
from framework.core.runtime.device import Runtime, is_out_of_memory


@dataclass(eq=False)
class BatchLimit:
    """Learns from running out of memory how large a batch may be, so that later batches do not fail in the same way.

    Attributes:
        runtime: The device.
        can_retry: Whether a pass that has failed halfway can be repeated. It cannot if the model is sharded, since the
            other ranks are then waiting inside that pass.
    """

    runtime: Runtime
    can_retry: bool = True
    _most_tokens: int | None = field(default=None, init=False)

    def run(self, generate: Callable[[Sequence[int]], None], rows: Sequence[int], length: int) -> None:
        """Call `generate` on consecutive parts of `rows`, each as large as fits.

        Args:
            generate: Generates for some rows. It must start afresh if it is given a row again.
            rows: The rows of one batch.
            length: The most tokens that a row can reach, with its prompt.

        Raises:
            TrainingError: Memory ran out, and no smaller batch can be tried.
        """
        while rows:
            size = self.most_rows(len(rows), length)
            try:
                generate(rows[:size])
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            else:
                rows = rows[size:]
                continue
            # This is outside the handler, whose traceback holds the cache of the failed batch.
            self.shrink(size, length)

    def most_rows(self, rows: int, length: int) -> int:
        """Return how many of these `rows` may share a batch, if each can reach `length` tokens. It is at least 1."""
        return rows if self._most_tokens is None else min(rows, max(1, self._most_tokens // length))

    def shrink(self, size: int, length: int) -> None:
        """Note that `size` rows of up to `length` tokens did not fit, or raise if nothing smaller can be tried."""
        gc.collect()
        self.runtime.empty_cache()
        if size == 1:
            raise TrainingError(
                f"memory ran out while generating a single sequence of up to {length:,} tokens. Lower max_new_tokens, "
                "or use shorter prompts."
            )
        if not self.can_retry:
            raise TrainingError(
                f"memory ran out while generating {size:,} sequences at once, and a sharded model cannot try again. "
                "Lower train.dataloader.max_tokens or global_batch_size, which set the size of these batches."
            )
        smaller = math.ceil(size / 2)
        self._most_tokens = smaller * length
        warn(f"memory ran out while generating {size:,} sequences at once. Trying again with {smaller:,}.")
