"""Runs checks in worker processes, so that one that crashes, hangs or spoils the device does not end the others."""

import multiprocessing
import os
import signal
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection, wait
from pathlib import Path

from framework.doctor.check import Check, Result

CHECK_TIMEOUT = 240.0
"""The seconds that one check may take, with its compiling and its workers' imports."""
_OUTPUT_SHOWN = 4000
_SECONDS_TO_END = 3


def run_checks(checks: Sequence[Check], timeout: float = CHECK_TIMEOUT) -> Iterator[Result]:
    """Yield the result of each check, in order. Checks with the same number of processes share their workers."""
    workers = None
    with tempfile.TemporaryDirectory(prefix="espalier-doctor-") as folder, ExitStack() as running:
        for check in checks:
            if check.obstacle is not None:
                yield Result(check.group, check.name, "skip", note=check.obstacle)
                continue
            if workers is None or len(workers.processes) != check.processes:
                running.close()
                workers = running.enter_context(closing(_Workers(check.processes, Path(folder))))
            result = workers.run(check, timeout)
            yield result
            if result.details is not None:  # After an exception a device may be unusable, and ranks out of step.
                workers = None


class _Workers:
    """One process for each rank. They are spawned, since a forked process cannot use CUDA."""

    def __init__(self, count: int, folder: Path) -> None:
        context = multiprocessing.get_context("spawn")
        port = _free_port()
        self.outputs = [folder / f"output-{rank}.txt" for rank in range(count)]
        self.pipes = []
        self.processes = []
        for rank, output in enumerate(self.outputs):
            output.write_bytes(b"")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, output, rank, count, port))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def run(self, check: Check, timeout: float) -> Result:
        """Return a failure of any rank, or else the result of rank 0."""
        results: dict[int, Result] = {}
        deadline = time.monotonic() + timeout
        rank = 0
        try:
            for rank in range(len(self.pipes)):
                self.pipes[rank].send(check)
            while pending := [number for number in range(len(self.pipes)) if number not in results]:
                ready = wait([self.pipes[number] for number in pending], deadline - time.monotonic())
                if not ready:
                    return self._crash(check, pending[0], f"it did not finish in {timeout:g} seconds")
                rank = next(number for number in pending if self.pipes[number] in ready)
                results[rank] = self.pipes[rank].recv()
                if results[rank].details is not None:  # The other ranks may be waiting for this one.
                    return results[rank]
        except (EOFError, ConnectionError):
            self.processes[rank].join(10)
            status = self.processes[rank].exitcode or 0
            ending = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return self._crash(check, rank, f"its process died ({ending})")
        return next((result for _, result in sorted(results.items()) if result.status != "pass"), results[0])

    def close(self) -> None:
        """Let the workers end by themselves, which frees their semaphores, and kill those that do not."""
        for pipe in self.pipes:
            pipe.close()
        for process in self.processes:
            process.join(_SECONDS_TO_END)
            process.kill()
            process.join()

    def _crash(self, check: Check, rank: int, note: str) -> Result:
        output = self.outputs[rank].read_text(errors="replace")[-_OUTPUT_SHOWN:]
        return Result(check.group, check.name, "FAIL", note=note, details=output)


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _serve(pipe: Connection, output: Path, rank: int, count: int, port: int) -> None:
    """Run each check that arrives, until the pipe closes. What the libraries print goes to `output`."""
    # All but the last are what torchrun would set.
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        HF_HUB_OFFLINE="1",
    )
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    with output.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)

    import torch

    from framework.core.progress import hide_loading_bars
    from framework.core.runtime import distributed
    from framework.core.runtime.true_fp32 import true_fp32

    hide_loading_bars()
    # The tensors on the CPU are tiny, and would lose more to waking further threads than they gain.
    torch.set_num_threads(1)
    distributed.join()
    with true_fp32():
        while True:
            check = pipe.recv()
            os.truncate(output, 0)
            # A check must not read the reference scores that an earlier one computed.
            os.environ["ESPALIER_CACHE"] = tempfile.mkdtemp(dir=output.parent)
            pipe.send(check.run())
