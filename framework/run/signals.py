"""A signal that would end a run waits for the end of the step, so that the run can save first."""

import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Self

from framework.core import say
from framework.core.runtime import distributed
from framework.core.runtime.crash_stacks import CRASH_STACKS

# A closed terminal sends the first, and batch systems send the others before a job's time is up. They are taken over
# only where they would end the process, and not where `nohup` or a program has given them another meaning.
_IF_FATAL = [getattr(signal, name) for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU") if hasattr(signal, name)]


class StopRequests:
    """A context in which these signals are only noted. A second Ctrl-C stops a single process at once.

    Attributes:
        received: The number of the latest signal that this process has received, or 0.
        is_forced: Whether a second Ctrl-C has come.
    """

    received = 0
    is_forced = False

    def __enter__(self) -> Self:
        self.received = 0
        self.is_forced = False
        self._previous_handlers = {}
        if threading.current_thread() is threading.main_thread():  # No other thread may handle signals.
            fatal = [one for one in _IF_FATAL if signal.getsignal(one) == signal.SIG_DFL and not CRASH_STACKS.uses(one)]
            for number in (signal.SIGINT, signal.SIGTERM, *fatal):
                self._previous_handlers[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *details: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # torchrun passes on the Ctrl-C that its ranks have had already, so there a second one means nothing more.
        if self.received and number == signal.SIGINT and distributed.world_size() == 1:
            self.is_forced = True
            raise KeyboardInterrupt
        self.received = number


def announce(number: int, saves: bool) -> None:
    """Say what the run does about a signal. After SIGHUP there may be no terminal to say it to."""
    with suppress(OSError):
        action = "saving, then stopping" if saves else "stopping. Nothing is saved, since train.checkpoint is false"
        say(f"{signal.Signals(number).name}: {action}.")
