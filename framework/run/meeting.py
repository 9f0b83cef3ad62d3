"""The points between steps at which the ranks compare notes, and learn that one of them has failed."""

import time
import traceback
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist

from framework.core import TrainingError, UserError
from framework.core.runtime import distributed

# A rank that has failed waits this long for the others, which may be stuck in a collective that it has left.
PATIENCE = timedelta(seconds=20)
# The other ranks then leave it this long to report its own error, which says more than theirs.
HEAD_START_SECONDS = 2.0
# torch owns the group, and ends it with the others.
_groups: "weakref.WeakValueDictionary[str, dist.ProcessGroup]" = weakref.WeakValueDictionary()


class AnotherRankFailed(Exception):
    """Tells a sound rank that all ranks have met, and that one of them has failed."""


class Meeting:
    """Uses a process group of its own, so that a rank can come here from anywhere without meeting another collective.

    All ranks build it together.
    """

    def __init__(self) -> None:
        self._group = None
        if distributed.world_size() > 1:
            self._group = _groups.get("meeting") or dist.new_group(backend="gloo", timeout=distributed.WAITING_TIMEOUT)
            _groups["meeting"] = self._group

    def attend(self, signal_number: int = 0, is_overdue: bool = False) -> tuple[int, bool]:
        """Wait for all ranks, and return the signal that any has received, and whether a checkpoint is overdue on any.

        Raises:
            AnotherRankFailed: One of them has come through `attend_after_failure`.
        """
        has_failed, signal_number, overdue = self._largest([0, signal_number, is_overdue], distributed.WAITING_TIMEOUT)
        if has_failed:
            raise AnotherRankFailed
        return signal_number, bool(overdue)

    def attend_after_failure(self) -> bool:
        """Return whether all other ranks have come in time, so that collectives are safe again."""
        try:
            self._largest([1, 0, 0], PATIENCE)
        except RuntimeError:
            return False
        return True

    def _largest(self, values: list[int], timeout: timedelta) -> list[int]:
        if self._group is None:
            return values
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
        options.timeout = timeout
        self._group.allreduce([tensor], options).wait()
        return tensor.tolist()


def first_failure(error: BaseException) -> Exception:
    """Return the error of the first rank that has failed by itself. All ranks call it together, after they have met."""
    own: Exception | None = None
    if isinstance(error, UserError | TrainingError):
        own = error
    elif not isinstance(error, AnotherRankFailed):  # It may not survive pickling.
        own = TrainingError(f"rank {distributed.rank()} has failed:\n{''.join(traceback.format_exception(error))}")
    return next(one for one in distributed.gather(own) if one is not None)


def give_head_start() -> None:
    """Wait until the rank that has failed has had time to report its error."""
    time.sleep(HEAD_START_SECONDS)
