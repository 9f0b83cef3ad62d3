"""Time limits while the event loop stands still, and against queries that no signal ends."""

import asyncio
import sqlite3
import time
from types import SimpleNamespace

import pytest

from framework.core.loop_clock import free_timeout
from framework.core.user_calls import Call, TooSlow, Worker, advance, call_all

ENDLESS = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x FROM n) SELECT max(x) FROM n"


async def exchange(seconds=0.001):
    async with free_timeout(0.2):
        for _ in range(10):
            await asyncio.sleep(seconds)
    return "answered"


def finished(call):
    while not call.poll():
        advance()
    return call.result


@pytest.mark.parametrize("stall", [lambda: time.sleep(0.3), lambda: call_all([lambda: time.sleep(0.3)], 5)])
def test_a_pass_of_the_model_or_another_call_counts_against_no_wait(stall):
    call = Call(exchange, 0.2)
    advance(0)
    stall()
    assert finished(call) == "answered"


def test_a_wait_that_is_really_too_long_still_ends():
    assert type(finished(Call(lambda: exchange(1), 5))) is TimeoutError


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_runaway_query_is_a_timeout_that_spares_other_connections(is_kept):
    own = SimpleNamespace(db=sqlite3.connect(":memory:"))
    other = SimpleNamespace(db=sqlite3.connect(":memory:"))
    half_read = other.db.execute("VALUES (1), (2), (3)")
    (result,) = call_all([lambda: (own.db if is_kept else sqlite3.connect(":memory:")).execute(ENDLESS)], 0.05)
    assert isinstance(result, TooSlow)
    assert half_read.fetchall() == [(1,), (2,), (3,)]
    assert own.db.execute("SELECT 1").fetchall() == [(1,)]


def test_a_runaway_query_on_a_thread_is_ended_too():
    def query():
        connection = sqlite3.connect(":memory:")
        connection.execute(ENDLESS)

    worker = Worker()
    assert isinstance(finished(Call(query, 0.2, worker=worker)), TooSlow)
    worker._thread.join(5)
    assert not worker._thread.is_alive()
