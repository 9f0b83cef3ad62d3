"""Whose fault an error is, and what becomes of the episode and of the step."""

import asyncio
import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import time
import urllib.request

import httpx
import numpy as np
import pytest
import requests

from framework import ENVIRONMENTS, REWARDS, TOOLS, EnvironmentFault
from framework.core import StepNotTaken
from framework.rl import play
from framework.rl.records import rollout_lines, step_metrics
from tests.support.episodes import Table, call
from tests.support.runs import assistant

DONE = assistant("Done.")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(play, "RETRY_SECONDS", (0, 0, 0))


@pytest.fixture
def dead_url(monkeypatch):
    """An address of this test's own on loopback, at which nothing listens."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def table_with(body, **settings):
    def act(text: str) -> str:
        """Acts.

        Args:
            text: What to do.
        """
        return body(text)

    TOOLS.register_module(module_cls=act, force=True)
    return Table(tools=["act"], **settings)


def raising(error):
    def body(text):
        raise error

    return body


def http_error(status):
    response = requests.Response()
    response.status_code = status
    return raising(requests.HTTPError(response=response))


def wrapping(text):
    try:
        raise ConnectionResetError
    except OSError as error:
        raise RuntimeError("the search failed") from error


def refusing(text):
    try:
        raise ConnectionResetError
    except OSError:
        raise ValueError("no such site") from None


def importing(text):
    import a_package_that_is_missing  # noqa: F401


def query(text):
    connection = sqlite3.connect(":memory:")
    try:
        return connection.execute(text).fetchall()
    finally:
        connection.close()


@pytest.mark.parametrize(
    ("body", "text", "shown"),
    [
        (raising(ValueError("invalid move")), "e9", "Error: ValueError: invalid move"),
        (raising(TypeError("give a number")), "x", "Error: TypeError: give a number"),
        (lambda text: {"a": 1}[text.lower()], "Z", "Error: KeyError: 'z'"),
        (lambda text: eval(text), "two + 2", "Error: NameError"),
        (lambda text: eval(text), "2 +", "Error: SyntaxError"),
        (lambda text: exec(text), "import no_such_thing", "Error: ModuleNotFoundError"),
        (lambda text: getattr("", text), "fly", "Error: AttributeError"),
        (lambda text: os.listdir(text), "notes", "Error: FileNotFoundError"),
        (query, "SELEKT", "Error: OperationalError"),
        (http_error(404), "page", "Error: HTTPError"),
        (refusing, "nowhere", "Error: ValueError: no such site"),
        (lambda text: 9**5000, "", "Error: the result has a number that is too long"),
        (lambda text: {"result": [9**5000]}, "", "Error: the result has a number that is too long"),
        (raising(ValueError(9**5000)), "", "Error: ValueError"),
    ],
)
def test_the_models_mistake_is_shown_to_it_and_counted(body, text, shown):
    (episode,) = table_with(body).play([[call("act", text=text), DONE]]).episodes
    assert episode.messages[1]["content"].startswith(shown)
    assert (episode.failed_calls, episode.fault, episode.answer) == (1, None, "Done.")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (lambda text: misspelt, "NameError"),  # noqa: F821
        (importing, "ModuleNotFoundError"),
        (lambda text: json.lods(text), "AttributeError"),
        (wrapping, "RuntimeError"),
        (http_error(500), "HTTPError"),
        (http_error(429), "HTTPError"),
        (raising(httpx.ReadTimeout("late")), "ReadTimeout"),
        (raising(ExceptionGroup("all", [BrokenPipeError()])), "ExceptionGroup"),
        (raising(SystemExit(1)), "SystemExit"),
        (raising(EnvironmentFault("the index is stale")), "the index is stale"),
    ],
)
def test_a_tool_that_keeps_failing_stops_the_step_although_other_episodes_skip_it(body, named):
    with pytest.raises(StepNotTaken, match=f"the tool 'act' .*{named}.* on row 1"):
        table_with(body).play([[DONE], [DONE], [call("act", text="a"), DONE]])


@pytest.mark.parametrize("get", [requests.get, httpx.get, urllib.request.urlopen])
def test_a_dead_server_is_tried_again_and_stops_the_step_even_if_most_calls_got_through(get, dead_url):
    tries = []

    def body(text):
        if text == "late":
            tries.append(text)
            get(dead_url)
        return "ok"

    scripts = [[call("act", text=text), DONE] for text in ("early", "early", "early", "late")]
    with pytest.raises(StepNotTaken, match=r"the tool 'act' raised .* for 4 tries"):
        table_with(body).play(scripts)
    assert len(tries) == 4


def test_an_episode_that_lost_its_connection_once_is_played_again():
    failures = [ConnectionResetError()]

    async def body(text):
        await asyncio.sleep(0)
        if text == "second" and failures:
            raise failures.pop()
        return text

    (episode,) = table_with(body).play([[call("act", text="first"), call("act", text="second"), DONE]]).episodes
    assert [message["content"] for message in episode.messages] == ["", "first", "", "second", "Done."]
    assert (failures, episode.fault, len(episode.turns)) == ([], None, 3)


def test_a_rare_fault_costs_only_its_episode_which_no_reward_function_sees(capsys):
    @REWARDS.register_module()
    def length(completions, log_extra):
        log_extra("said", [messages[1]["content"] for messages in completions])
        return [len(messages[1]["content"]) for messages in completions]

    table = table_with(lambda text: text or misspelt, rewards=["length"])  # noqa: F821
    rollouts = table.play([[call("act", text=text), DONE] for text in ("a", "", "abc")])
    lines = rollout_lines(rollouts.episodes, rollouts.scores, np.zeros(3))
    assert [(line["reward"], line["said"], "fault" in line) for line in lines] == [
        (1, "a", False),
        (None, None, True),
        (3, "abc", False),
    ]
    assert "NameError" not in json.dumps(lines[1]["messages"])
    metrics = step_metrics(rollouts.episodes, rollouts.scores, 3, has_tools=True)
    assert (metrics["reward"], metrics["fault_share"], metrics["failed_tool_calls"]) == (2, 1 / 3, 0)
    assert "the tool 'act' raised NameError" in capsys.readouterr().err


@pytest.mark.parametrize(
    "written",
    [
        '<tool_call>\n{"name": "act", "arguments": {"text": 42}\n</tool_call>',
        "<tool_call>\n{'name': 'act', text: 42}\n</tool_call>",
        '<tool_call>\n{"name": "act", "arguments": {"text": "42',
    ],
)
def test_a_call_that_cannot_be_read_is_an_error_and_no_answer(written):
    table = table_with(str, rewards=[{"type": "regex", "pattern": "42"}], max_tool_turns=1)
    rollouts = table.play([[assistant(written), DONE], [assistant(written)] * 2])
    corrected, stubborn = rollouts.episodes
    assert corrected.messages[1]["content"].startswith("Error: the tool call cannot be read")
    assert (corrected.failed_calls, corrected.has_answer) == (1, True)
    assert (stubborn.failed_calls, stubborn.has_answer) == (2, False)
    assert rollouts.scores.total.tolist() == [0, 0]


def test_a_fault_that_keeps_coming_back_stops_the_run():
    table = table_with(lambda text: text or misspelt)  # noqa: F821
    scripts = [[call("act", text=text), DONE] for text in ("a", "", "b")]
    for step in range(4):
        table.play(scripts, step=step)
    with pytest.raises(StepNotTaken, match="For 5 batches"):
        table.play(scripts, step=4)


def test_a_tool_that_keeps_the_gil_stops_the_step_without_using_up_every_episodes_limit():
    tries = []

    def body(text):
        tries.append(text)
        return re.match(r"(a+)+$", text)

    with pytest.raises(StepNotTaken, match=r"the tool 'act' raised TimeoutError .*train\.rollout\.timeout"):
        table_with(body, timeout=0.05).play([[call("act", text="a" * 60 + "b"), DONE]] * 8)
    assert len(tries) == 3


def calls_of(*texts):
    return [[call("act", text=text), DONE] for text in texts]


def in_missing_database(text):
    return sqlite3.connect("missing/shop.db").execute(text).fetchall()


def misspelt_statement(text):
    return sqlite3.connect(":memory:").execute("select prize where 'a' = ?", (text,)).fetchall()


def quantity(text):
    order = json.loads(text)
    return order["qty"]


def checked_first(text):
    json.loads(text)
    return os.environ["A_KEY_THAT_IS_NOT_SET"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (in_missing_database, "OperationalError"),
        (misspelt_statement, "prize"),
        (lambda text: sqlite3.connect(":memory:").execute(f"selct '{text}'"), "selct"),
        (lambda text: subprocess.run([sys.executable, "-S", "missing.py", text], check=True), "CalledProcessError"),
        (lambda text: text.uper(), "AttributeError"),
        (lambda text: text + 1, "TypeError"),
        (lambda text: os.listdir("index"), "FileNotFoundError"),
        (checked_first, "KeyError"),
    ],
)
def test_a_tool_that_fails_alike_whatever_it_is_sent_stops_the_step(body, named):
    with pytest.raises(StepNotTaken, match=f"the tool 'act' raised .*{named}.* on row 1.*raise ValueError"):
        table_with(body).play([[DONE], *calls_of("1", "2", "nonsense")])


@pytest.mark.parametrize(
    ("body", "texts"),
    [
        (quantity, ["abc", "xyz"]),
        (quantity, ["{}", '{"item": 1}']),
        (quantity, ["[1]", "[2]"]),
        (lambda text: re.match(r"(\w\d)-(\w\d)", text).group(2), ["castle", "resign"]),
        (lambda text: [5, 6][int(text)], ["7", "8"]),
        (query, ["select", "select * from"]),
        (query, ["select a from users", "select b from users"]),
        (query, ["select 1; select 2", "select 3; select 4"]),
        (lambda text: subprocess.run([sys.executable, "-Sc", text], check=True, capture_output=True), ["a b", "c d"]),
        (raising(RuntimeError("not now")), ["a", "b"]),
        (lambda text: text == "fine" or os.listdir("index"), ["a", "b", "fine"]),
    ],
)
def test_nonsense_for_a_healthy_tool_is_the_models_error_even_if_no_call_works(body, texts):
    episodes = table_with(body).play(calls_of(*texts)).episodes
    assert [(one.fault, one.failed_calls) for one in episodes] == [(None, text != "fine") for text in texts]


class Stack:
    def reset(self):
        self.items = []

    def pop(self) -> int:
        """Takes the top."""
        return self.items.pop()

    def peek(self) -> int:
        """Shows the top."""
        raise ValueError("it is empty")

    def push(self, item: int) -> None:
        """Adds an item.

        Args:
            item: The item.
        """
        self.itms.append(item)


def test_an_accident_without_arguments_and_a_missing_attribute_of_the_tools_object_are_faults():
    ENVIRONMENTS.register_module(module_name="stack", module_cls=Stack, force=True)
    (episode,) = Table(environment="stack").play([[call("peek"), DONE]]).episodes
    assert episode.messages[1]["content"] == "Error: ValueError: it is empty"
    for made, named in [(call("pop"), "IndexError"), (call("push", item=1), "AttributeError")]:
        with pytest.raises(StepNotTaken, match=named):
            Table(environment="stack").play([[made, DONE]])


@pytest.mark.parametrize(("other", "tries", "is_fault"), [("block", 2, False), ("pass", 1, True)])
def test_a_clients_timeout_is_tried_again_only_if_the_loop_has_stalled(other, tries, is_fault):
    started = []

    async def body(text):
        if text == "block":
            while not started:
                await asyncio.sleep(0)
            time.sleep(0.7)
        elif text == "ask":
            started.append(text)
            if len(started) == 1:  # Only the first try times out, whenever the other call runs.
                async with asyncio.timeout(0.4):
                    await asyncio.sleep(5)
        return "ok"

    episodes = table_with(body).play(calls_of("ask", other, "pass")).episodes
    assert (len(started), episodes[0].fault is not None) == (tries, is_fault)


def test_a_connection_that_is_dropped_during_a_long_stall_uses_up_no_try(monkeypatch):
    monkeypatch.setattr(play, "RETRY_SECONDS", ())
    monkeypatch.setattr(play, "_STALL_THAT_LOSES_CONNECTIONS", 0.2)
    failures = [ConnectionResetError()]

    async def body(text):
        if failures:
            time.sleep(0.3)
            raise failures.pop()

    assert table_with(body).play(calls_of("a")).episodes[0].fault is None
