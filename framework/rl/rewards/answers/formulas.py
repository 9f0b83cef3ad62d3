"""Compares formulas in a process of its own, where the work is bounded whichever thread has asked."""

import atexit
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading

from framework.rl.rewards.answers import formula_worker
from framework.rl.rewards.answers.numerals import RELATIVE_ERROR


class _Worker:
    """Starts the process at the first question, and again after it has died."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.lock = threading.Lock()
        atexit.register(self.stop)

    def ask(self, question: bytes) -> bool:
        """Return the verdict. A question of which the process dies twice has the verdict no."""
        with self.lock:
            try:
                return (self._exchange(question) or self._exchange(question)).strip() == b"1"
            except BaseException:  # After an interrupt, its next line would answer the wrong question.
                self.stop()
                raise

    def stop(self) -> None:
        """End the process, if there is one."""
        if self.process is not None:
            with self.process as process:
                self.process = None
                process.kill()

    def _exchange(self, question: bytes) -> bytes:
        process = self.process or self._start()
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            process.stdin.write(question + b"\n")
            line = process.stdout.readline()
        except BrokenPipeError:
            line = b""
        if not line:
            self.stop()
        return line

    def _start(self) -> "subprocess.Popen[bytes]":
        with tempfile.TemporaryFile() as errors:
            process = self.process = subprocess.Popen(
                [sys.executable, "-P", formula_worker.__file__],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "PYTHONHASHSEED": "0"},
                start_new_session=True,  # Ctrl-C is for the run, which finishes its step.
            )
            assert process.stdout is not None
            if process.stdout.readline().strip() != b"1":
                errors.seek(0)
                reason = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise RuntimeError(f"math-verify does not work: {reason or 'it misjudges a simple formula'}")
        return process


_WORKER = _Worker()


@functools.lru_cache(maxsize=4096)
def are_equivalent(solution: str, answer: str, relative_error: float = float(RELATIVE_ERROR)) -> bool:
    """Return whether two LaTeX formulas mean the same. One that cannot be read or worked out in time does not."""
    return _WORKER.ask(json.dumps([solution, answer, relative_error]).encode())
