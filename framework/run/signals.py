"""SIGTERM and Ctrl-C during training wait for the end of the step, so that the run can save first."""

import signal
import threading
from types import FrameType
from typing import Self

from framework.core import say
from framework.core.runtime import distributed


class StopRequests:
    """A context in which these signals are only noted. A second Ctrl-C stops a single process at once."""

    def __enter__(self) -> Self:
        self._received = 0
        self._previous_handlers = {}
        if threading.current_thread() is threading.main_thread():  # No other thread may handle signals.
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *details: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # torchrun passes on the Ctrl-C that its ranks have had already, so there a second one means nothing more.
        if self._received and number == signal.SIGINT and distributed.world_size() == 1:
            raise KeyboardInterrupt
        self._received = number

    def pending(self) -> int:
        """Return the number of the signal that any rank has received, or 0."""
        if number := max(distributed.gather(self._received)):
            say(f"{signal.Signals(number).name}: saving, then stopping.")
        return number
