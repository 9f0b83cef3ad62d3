"""A rank that dies of a fatal signal prints the Python and the native stacks of all its threads, and does die."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support.ranks import ROOT, free_port, rank_environment

# It joins as a program under torchrun does when it builds a trainer, and has a second Python thread.
RANK = """
import ctypes, os, signal, sys, threading, time
from framework.core.runtime import crash_stacks, distributed

def bystander():
    time.sleep(600)

def culprit():
{body}

threading.Thread(target=bystander, daemon=True).start()
{before}
distributed.join()
distributed.join()
culprit()
"""
# glibc finds this double free while it holds its lock. The block is too large for its caches, which need no lock.
DOUBLE_FREE = """
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
blocks = sorted(libc.malloc(50_000) for _ in range(50))
for _ in range(2):
    libc.free(ctypes.c_void_p(blocks[25]))
"""


def program(body, before=""):
    return [sys.executable, "-c", RANK.format(body=textwrap.indent(body, "    "), before=before)]


def run_rank(body, before=""):
    """Run the only rank of a job. This returns once its watcher has ended too, since that holds the same pipes."""
    environment = os.environ | {"TORCHELASTIC_RUN_ID": "job", "PYTHONPATH": str(ROOT)}
    return subprocess.run(program(body, before), env=environment, capture_output=True, text=True, timeout=200)


def assert_has_python_stacks(output):
    assert output.count("Fatal Python error") == 1, output
    assert re.search(r"line \d+ in culprit", output), output
    assert re.search(r"line \d+ in bystander", output), output


def native_threads(output, name):
    return set(re.findall(rf"{name}\(\d+\), PID: \d+, Thread (\d+)", output))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "body", "native_frame"),
    [("SIGSEGV", "ctypes.string_at(0)", "ffi_call"), ("SIGABRT", "os.abort()", ": abort + ")],
    ids=["SIGSEGV", "SIGABRT"],
)
def test_a_crash_prints_both_kinds_of_stack_and_keeps_its_signal(name, body, native_frame):
    # pytest and torchrun's `record` turn faulthandler on as well.
    done = run_rank(body, before="import faulthandler; faulthandler.enable()")
    assert done.returncode == -getattr(signal, name)
    assert_has_python_stacks(done.stderr)
    assert len(native_threads(done.stderr, name)) >= 2
    assert native_frame in done.stderr


@pytest.mark.slow
def test_each_of_two_ranks_prints_the_stacks_of_gloos_threads():
    port = free_port()
    environments = [os.environ | rank_environment(rank, 2, port) | {"PYTHONPATH": str(ROOT)} for rank in (0, 1)]
    # gloo's threads free the barrier's tensors after it returns, and one that is inside malloc cannot print its stack.
    command = program("distributed.barrier()\ntime.sleep(2)\nos.abort()")
    ranks = [subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for env in environments]
    try:
        for rank in ranks:
            output = rank.communicate(timeout=200)[1]
            assert_has_python_stacks(output)
            assert "ProcessGroupGloo::runLoop" in output
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.slow
def test_a_crash_inside_malloc_does_not_leave_the_rank_hanging():
    done = run_rank(DOUBLE_FREE, before="crash_stacks.PRINTING_SECONDS = 2")
    assert done.returncode == -signal.SIGKILL
    assert_has_python_stacks(done.stderr)
    assert "hung while printing its native stacks" in done.stderr


@pytest.mark.slow
def test_an_interrupt_and_a_forked_childs_crash_leave_the_rank_running():
    body = """
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("interrupted", flush=True)
if os.fork() == 0:
    os.abort()
os.wait()
time.sleep(2)
print("still running")
"""
    done = run_rank(body, before="crash_stacks.PRINTING_SECONDS = 0.5")
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == ["interrupted", "still running"]
    assert re.search(r"line \d+ in culprit", done.stderr)
    assert not native_threads(done.stderr, "SIGINT")


@pytest.mark.slow
def test_a_signal_that_the_job_ignores_stays_harmless():
    body = "signal.raise_signal(signal.SIGUSR2)\nos.abort()"
    done = run_rank(body, before="signal.signal(signal.SIGUSR2, signal.SIG_IGN)")
    assert done.returncode == -signal.SIGABRT
    assert_has_python_stacks(done.stderr)
