"""The time limit on the user's code."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import time

import pytest

from framework.core.user_calls import Call, Worker, advance, call_all

LIMIT = 0.05


def backtracking():
    return re.match(r"(a+)+$", "a" * 60 + "b")


def power():
    exponent = 9**9
    return 9**exponent


def judge_that_hides_errors():
    scores = []
    for _ in range(20):
        try:
            time.sleep(60)
        except:  # noqa: E722
            scores.append(0)
    return scores


async def async_backtracking():
    await asyncio.sleep(0)
    return backtracking()


async def gathered_backtracking():
    return await asyncio.gather(async_backtracking())


async def async_judge_that_hides_errors():
    with contextlib.suppress(BaseException):
        await asyncio.sleep(60)
    return 0


@pytest.mark.parametrize(
    "function",
    [
        backtracking,
        power,
        judge_that_hides_errors,
        async_backtracking,
        gathered_backtracking,
        async_judge_that_hides_errors,
    ],
)
def test_the_limit_holds(function):
    started = time.monotonic()
    (result,) = call_all([function], LIMIT)
    assert isinstance(result, TimeoutError)
    assert time.monotonic() - started < 10


def test_time_that_another_call_takes_does_not_count():
    quick, slow = call_all([lambda: asyncio.sleep(0, "quick"), lambda: time.sleep(60)], 0.3)
    assert isinstance(slow, TimeoutError)
    assert quick == "quick"


def test_a_call_on_a_thread_is_given_up_and_stopped():
    stopped = []

    def spin():
        try:
            while True:
                time.sleep(0.001)
        finally:
            stopped.append(True)

    call = Call(spin, LIMIT, worker=Worker())
    deadline = time.monotonic() + 10
    while not (call.poll() and stopped) and time.monotonic() < deadline:
        advance()
    assert isinstance(call.result, TimeoutError)
    assert stopped


def test_coroutines_share_one_loop_even_inside_a_notebooks():
    async def own_loop():
        return asyncio.get_running_loop()

    async def notebook():
        return call_all([own_loop, lambda: asyncio.sleep(0, 1)], 5), asyncio.get_running_loop()

    (loop, one), outer = asyncio.run(notebook())
    assert (call_all([own_loop], 5), one) == ([loop], 1)
    assert loop is not outer


def test_chdir_is_undone():
    before = os.getcwd()
    assert call_all([lambda: os.chdir("..")], 5) == [None]
    assert os.getcwd() == before


_UNINTERRUPTIBLE = """
import hashlib, itertools
from framework.core import time_limit, user_calls
time_limit.GRACE_SECONDS = 0.2
def keeps_the_gil():
    sum(itertools.repeat(1))
def never_returns_to_python():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
user_calls.call_all([{}], 0.05)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["keeps_the_gil", "never_returns_to_python"])
def test_code_that_no_signal_reaches_ends_the_process_and_is_named(name):
    command = [sys.executable, "-c", _UNINTERRUPTIBLE.format(name)]
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=root, check=False)
    assert ended.returncode == 1
    assert f"in {name}" in ended.stderr
    assert "Traceback" not in ended.stderr
