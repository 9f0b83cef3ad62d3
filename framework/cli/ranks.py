"""Under torchrun, the first error of any rank ends them all, wherever they are waiting."""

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

SECONDS_BETWEEN_LOOKS = 0.2
# torchrun kills the other ranks when one exits, so a failing rank first gives them this long to say why.
SECONDS_TO_LEAVE = 15.0


class _Failures:
    """They go through the rendezvous store, which still answers while a collective is stuck."""

    def __init__(self) -> None:
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
        self.store = dist.PrefixStore(f"espalier/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        self.leaving, self.done = threading.Lock(), threading.Event()

    def watch(self) -> None:
        with suppress(RuntimeError):  # The store has gone with its host, which the main thread will notice.
            while not self.done.wait(SECONDS_BETWEEN_LOOKS):
                if self.store.check(["failure"]):
                    self.leave(self.store.get("failure"))

    def report(self, error: Exception) -> NoReturn:
        foreseen = isinstance(error, UserError | TrainingError)
        message = str(error) if foreseen else "".join(traceback.format_exception(error)).rstrip()
        failure: str | bytes = json.dumps([distributed.rank(), exit_status(error), message])
        with suppress(RuntimeError):
            failure = self.store.compare_set("failure", "", str(failure))
        self.leave(failure)

    def leave(self, failure: str | bytes) -> NoReturn:
        self.leaving.acquire()
        culprit, status, message = json.loads(failure)
        lines = message.splitlines()
        if distributed.local_rank():  # The machine's first rank prints it whole.
            message = lines[-1] if message.startswith("Traceback") else lines[0]
        say_error(f"error on rank {culprit}: {message}")
        sys.stdout.flush()
        with suppress(RuntimeError):
            deadline, left = time.monotonic() + SECONDS_TO_LEAVE, self.store.add("left", 1)
            must_wait = dist.is_torchelastic_launched() or distributed.is_main()  # Which then hosts the store.
            while must_wait and left < distributed.world_size() and time.monotonic() < deadline:
                time.sleep(SECONDS_BETWEEN_LOOKS / 4)
                left = self.store.add("left", 0)
        os._exit(status)


@contextmanager
def all_ranks() -> Iterator[None]:
    distributed.join()
    failures = _Failures()
    watcher = threading.Thread(target=failures.watch, daemon=True)
    watcher.start()
    try:
        yield
        distributed.barrier()
    except Exception as error:
        failures.report(error)
    finally:
        failures.done.set()
        watcher.join()
    dist.destroy_process_group()
