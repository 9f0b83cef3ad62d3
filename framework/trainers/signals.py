"""SIGTERM and Ctrl-C during training wait for the end of the step, so that the run can save first."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from framework.core.console import say
from framework.core.runtime import distributed

_SIGNALS = signal.SIGINT, signal.SIGTERM


class StopRequests:
    def __enter__(self) -> Self:
        self._number = 0
        is_main_thread = threading.current_thread() is threading.main_thread()  # No other may handle signals.
        self._before = {number: signal.signal(number, self._note) for number in _SIGNALS if is_main_thread}
        return self

    def __exit__(self, *details: Any) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _note(self, number: int, frame: FrameType | None) -> None:
        # torchrun passes on the Ctrl-C that its ranks have had already, so there a second one means nothing more.
        if self._number and number == signal.SIGINT and distributed.world_size() == 1:
            raise KeyboardInterrupt
        self._number = number

    def pending(self) -> int:
        """The signal that any rank has had, or 0."""
        if number := max(distributed.gather(self._number)):
            say(f"{signal.Signals(number).name}: saving, then stopping.")
        return number
