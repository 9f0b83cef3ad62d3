"""The program that prints a crashing process's Python stacks, and kills that process if it then fails to die.

`crash_stacks.py` starts it as a script, with that process's id and a number of seconds. It imports only the standard
library, so that it stays small.
"""

import os
import select
import signal
import sys
import time

_STDIN = 0
_STDERR = 2


def watch(process: int, seconds: float) -> None:
    """Copy the input to the error output. Kill `process` if the input is still open `seconds` after its first byte."""
    select.select([_STDIN], [], [])
    deadline = time.monotonic() + seconds
    unfinished_line = b""
    while select.select([_STDIN], [], [], max(0, deadline - time.monotonic()))[0]:
        received = os.read(_STDIN, 2**16)
        if not received:
            os.write(_STDERR, unfinished_line)
            return
        # Only whole lines are written, because the native stacks go to the same place at the same time.
        lines, newline, unfinished_line = (unfinished_line + received).rpartition(b"\n")
        os.write(_STDERR, lines + newline)
    if os.getppid() == process:  # Otherwise it has died, and another process may have its id by now.
        try:
            os.write(_STDERR, f"process {process} hung while printing its native stacks, so it is killed.\n".encode())
        finally:
            os.kill(process, signal.SIGKILL)


if __name__ == "__main__":
    watch(int(sys.argv[1]), float(sys.argv[2]))
