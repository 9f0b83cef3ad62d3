"""Runs a command on several ranks, so that the first error of any rank ends them all, wherever they are waiting."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist

from framework.core.console import say_error
from framework.core.errors import TrainingError, UserError, exit_status
from framework.core.runtime import distributed

POLL_SECONDS = 0.2
# torchrun kills the other ranks when one exits, so a failing rank first gives them this long to print the error.
EXIT_GRACE_SECONDS = 15.0
_SILENCE_VARIABLE = "ESPALIER_SILENCE_TIMEOUT"


class _FailureChannel:
    """Shares the first failure through the rendezvous store, which still answers while a collective is stuck.

    A failure is the JSON of a list: the rank that failed, the exit status and the message.
    """

    def __init__(self) -> None:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
        self.store = dist.PrefixStore(f"espalier/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        self.exit_lock = threading.Lock()
        self.finished = threading.Event()
        self.rank = distributed.rank()
        self.neighbour = (self.rank + 1) % distributed.world_size()
        self.neighbours_beats = 0
        self.patience = distributed.seconds_from_environment(_SILENCE_VARIABLE, 300)

    def watch(self) -> None:
        """Give a heartbeat until the command has finished, and end this process if any rank reports a failure."""
        with suppress(RuntimeError):  # The store has gone with its host, which `listen` will notice.
            while not self.finished.wait(POLL_SECONDS):
                self.store.add(f"beats/{self.rank}", 1)
                self.neighbours_beats = self.store.add(f"beats/{self.neighbour}", 0)
                if self.store.check(["failure"]):
                    self._exit(self.store.get("failure"))

    def listen(self) -> None:
        """End this process if the next rank's heartbeat stops arriving. A cut link gives no error, only silence.

        It counts its own polls and not the time, so that a pause of this process is not taken for the other's.
        """
        heard = silent_polls = 0
        while not self.finished.wait(POLL_SECONDS):
            silent_polls = silent_polls + 1 if heard == self.neighbours_beats else 0
            heard = self.neighbours_beats
            if silent_polls * POLL_SECONDS > self.patience:
                error = TrainingError(
                    f"nothing has come from rank {self.neighbour} for {self.patience:g} seconds. Check the machines "
                    f"and their network, and run the same command to resume. {_SILENCE_VARIABLE} sets this limit."
                )
                # Reporting needs the store, which may be on the other side of the cut.
                threading.Thread(target=self.report, args=(error,), daemon=True).start()
                time.sleep(min(EXIT_GRACE_SECONDS, self.patience))
                if self.exit_lock.acquire(blocking=False):
                    say_error(f"error on rank {self.rank}: {error}")
                os._exit(exit_status(error))

    def report(self, error: Exception) -> NoReturn:
        """Publish `error` unless another rank has failed first, and end this process with the first failure."""
        if isinstance(error, UserError | TrainingError):
            message = str(error)
        else:
            message = "".join(traceback.format_exception(error)).rstrip()
        failure: str | bytes = json.dumps([distributed.rank(), exit_status(error), message])
        with suppress(RuntimeError):
            failure = self.store.compare_set("failure", "", str(failure))
        self._exit(failure)

    def _exit(self, failure: str | bytes) -> NoReturn:
        self.exit_lock.acquire()  # It is never released, so that only one of the two threads prints.
        failed_rank, status, message = json.loads(failure)
        if distributed.local_rank() != 0:  # The machine's first rank prints it in full, and the others one line.
            lines = message.splitlines()
            message = lines[-1] if message.startswith("Traceback") else lines[0]
        say_error(f"error on rank {failed_rank}: {message}")
        sys.stdout.flush()
        with suppress(RuntimeError):
            self._wait_for_other_ranks()
        os._exit(status)

    def _wait_for_other_ranks(self) -> None:
        deadline = time.monotonic() + EXIT_GRACE_SECONDS
        exiting_ranks = self.store.add("left", 1)
        # Without torchrun only the main rank has to wait, because it hosts the store.
        must_wait = dist.is_torchelastic_launched() or distributed.is_main()
        while must_wait and exiting_ranks < distributed.world_size() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)
            exiting_ranks = self.store.add("left", 0)


@contextmanager
def process_group() -> Iterator[None]:
    """Join the other ranks for the duration of the block. An error on any rank ends every process."""
    distributed.join()
    channel = _FailureChannel()
    threads = [threading.Thread(target=target, daemon=True) for target in (channel.watch, channel.listen)]
    for thread in threads:
        thread.start()
    try:
        yield
        distributed.barrier()
    except Exception as error:
        channel.report(error)
    finally:
        channel.finished.set()
        for thread in threads:
            thread.join(EXIT_GRACE_SECONDS)
    distributed.leave()
