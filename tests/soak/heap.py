"""Repeats parallel jobs under load, with glibc's heap checks: `python -m tests.soak.heap [--minutes N] [CASE ...]`.

A case is one of the layout tests', such as `reward-fsdp`. A launch runs all the cases in the same two processes, as a
test file does, so each job meets what the earlier ones left behind. A rank that dies leaves its stacks in the output.
The heap checks switch off our own tuning of malloc, so every second launch runs without them.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.parallel.jobs import job, launch_jobs
from tests.parallel.test_layouts_scorers import CASES
from tests.soak.gloo_race import HEAP_CHECKS


@contextmanager
def busy_processes(count):
    """Keep `count` processes spinning, so that the ranks' threads are interrupted at arbitrary points."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def soak(cases, minutes, scratch):
    """Start launches until the time is up, and return the number of jobs that failed."""
    jobs = {case: job(scratch, *case.split("-")) for case in cases}
    deadline = time.monotonic() + 60 * minutes
    launches = 0
    failed = 0
    while time.monotonic() < deadline:
        checks = HEAP_CHECKS if launches % 2 == 0 else {}
        with mock.patch.dict(os.environ, checks), tempfile.TemporaryDirectory(dir=scratch) as folder:
            failures = launch_jobs(2, jobs, Path(folder))
        for case, output in failures.items():
            print(f"launch {launches}, {case}:\n{output}", flush=True)
        launches += 1
        failed += len(failures)
    print(f"{failed} of {launches * len(jobs)} jobs failed, in {launches} launches")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="by default those of test_layouts_scorers.py")
    parser.add_argument("--minutes", type=float, default=10, help="no launch starts after this time")
    parser.add_argument("--load", type=int, default=os.cpu_count(), help="the number of busy processes")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, busy_processes(arguments.load):
        return soak(arguments.cases, arguments.minutes, Path(scratch)) > 0


if __name__ == "__main__":
    sys.exit(main())
