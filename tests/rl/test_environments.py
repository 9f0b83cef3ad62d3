"""Environments, and the state and the threads of the user's code in an episode."""

import asyncio
import contextlib
import functools
import io
import os
import random
import signal
import sqlite3
import threading
import time
from pathlib import Path
from random import randint

import numpy as np
import pytest
import torch
from transformers.utils import get_json_schema

from framework import ENVIRONMENTS, REWARDS, TOOLS
from framework.core import ConfigError, DataError, StepNotTaken
from tests.support import online, oracle
from tests.support.dice import Dice
from tests.support.episodes import Table, call
from tests.support.runs import assistant, first_step, read_log, user, without_timings

DONE = assistant("Done.")


class Counter:
    """The example of TRL's manual."""

    def reset(self, **kwargs) -> str | None:
        self.counter = 0
        self.target = kwargs.get("target")
        return f" Count to {self.target}."

    def increment(self, step: int) -> int:
        """Increment the internal counter.

        Args:
            step: Value to add to the counter.

        Returns:
            The updated counter value.
        """
        self.counter += step
        return self.counter

    def get_reward(self) -> float:
        return float(self.counter == self.target)

    @property
    def unready(self):
        raise AssertionError("a property is no tool, and is not read")


def table_of(environment, rewards=(), **settings):
    ENVIRONMENTS.register_module(module_name="game", module_cls=environment, force=True)
    return Table(environment="game", rewards=rewards, **settings)


def results(rollouts):
    return [[one["content"] for one in episode.messages if one["role"] != "assistant"] for episode in rollouts.episodes]


def adding(*steps):
    return [*(call("increment", step=step) for step in steps), DONE]


@pytest.mark.parametrize("factory", [Counter, lambda: Counter()])
def test_a_class_for_trl_has_an_instance_for_each_episode(factory):
    table = table_of(factory)
    rollouts = table.play([adding(1, 2), adding(2, 2)], [{"target": 3}, {"target": 4}])
    assert results(rollouts) == [["1", "3"], ["2", "4"]] * 2
    assert rollouts.scores.by_name["Counter"].tolist() == rollouts.scores.total.tolist() == [1, 0, 0, 1]
    expected = table.encoder.tokenizer.apply_chat_template(
        [user("Go Count to 4.")],
        tools=[get_json_schema(Counter().increment)],
        add_generation_prompt=True,
        return_dict=False,
    )
    assert rollouts.episodes[2].turns[0][0].tolist() == expected
    assert rollouts.episodes[2].dialogue[0] == user("Go Count to 4.")


def test_a_reward_function_sees_the_instances_before_they_are_closed():
    closed = []

    class Closing(Counter):
        async def close(self):
            closed.append(self.counter)

    @REWARDS.register_module()
    def reached(environments, **columns):
        assert not closed
        return [environment.counter for environment in environments]

    assert table_of(Closing, ["reached"]).play([adding(5), adding(7)]).scores.total.tolist() == [5, 7]
    assert sorted(closed) == [5, 7]


@pytest.mark.parametrize("method", ["reset", "get_reward"])
def test_any_error_of_reset_or_get_reward_is_a_fault_and_every_instance_is_closed(method):
    closed = []

    def fail(self, **row):
        raise ValueError("no such level")

    broken = type("Broken", (Counter,), {method: fail, "close": lambda self: closed.append(self)})
    with pytest.raises(StepNotTaken, match=f"'{method}' of the environment Broken raised ValueError"):
        table_of(broken).play([[DONE]] * 3)
    assert len(set(closed)) == 3


@pytest.mark.parametrize("reward", [float("nan"), 10**400, "1"])
def test_a_reward_that_is_no_number_stops_the_step(reward):
    with pytest.raises(StepNotTaken, match="neither a finite number nor None"):
        table_of(type("Odd", (Counter,), {"get_reward": lambda self: reward})).play([[DONE]])


class Guess:
    def __init__(self, secret: int = 5):
        self.secret = secret

    async def reset(self, level):
        self.is_found = False

    async def step(self, message: str) -> str | None:
        self.is_found = int(message) == self.secret
        return None if self.is_found else "No."

    async def get_reward(self):
        return self.is_found


def test_step_answers_replies_and_rows_choose_their_environment():
    ENVIRONMENTS.register_module(module_cls=Guess)
    ENVIRONMENTS.register_module(module_cls=Counter)
    table = Table(environment={"a": {"type": "Guess", "secret": 7}, "b": "Counter"}, rewards=(), max_tool_turns=2)
    scripts = [list(map(assistant, script)) for script in (["5", "seven", "7"], ["1", "2", "3", "7"])]
    rollouts = table.play(scripts, [{"environment": "a", "level": 1, "other": 2}, {"environment": "b", "target": 0}])
    error = "Error: ValueError: invalid literal for int() with base 10: 'seven'"
    assert results(rollouts) == [["No.", error], ["No.", "No."], [], []]
    assert [(one.is_truncated, len(one.tools)) for one in rollouts.episodes] == [(0, 0), (1, 0), (0, 1), (0, 1)]
    assert rollouts.scores.total.tolist() == [1, 0, 1, 1]
    with pytest.raises(DataError, match="row 1: its 'environment' is 'c'"):
        table.play(scripts, [{"environment": "c"}])


def test_step_and_close_stay_tools_where_trl_would_offer_them():
    class Door(Counter):
        def step(self, message: str) -> str:
            """Echoes.

            Args:
                message: The text.
            """
            return message

        def close(self, door: int) -> str:
            """Closes a door.

            Args:
                door: Which.
            """
            return f"shut {door}"

    assert results(table_of(Door).play([[call("step", message="hi"), call("close", door=2), DONE]])) == [
        ["hi", "shut 2"]
    ]


@pytest.mark.parametrize(
    ("members", "problem"),
    [
        ({"get_reward": lambda self: 1}, "has no method 'reset'"),
        ({"reset": lambda self: None}, "train.rewards: missing"),
        ({"reset": lambda self: None, "helper": lambda self, x: x}, "'helper' cannot be described"),
    ],
)
def test_a_class_that_cannot_serve_is_refused(members, problem):
    with pytest.raises(ConfigError, match=problem):
        table_of(type("Bad", (), members))


class Cart:
    def __init__(self):
        self.items = []
        self.lock = threading.Lock()

    def add(self, item: str) -> list:
        """Adds an item.

        Args:
            item: What.
        """
        with self.lock:
            self.items.append(item)
        return self.items

    __call__ = add


@pytest.mark.parametrize("tool_of", [lambda cart: cart.add, lambda cart: cart])
def test_episodes_do_not_share_the_object_of_a_tool_and_results_are_written_down_at_once(tool_of):
    TOOLS.register_module(module_name="add", module_cls=tool_of(Cart()))
    scripts = [[call("add", item=first), call("add", item="z"), DONE] for first in "ab"]
    assert results(Table(tools=["add"]).play(scripts)) == [['["a"]', '["a", "z"]'], ['["b"]', '["b", "z"]']]


def test_state_that_cannot_be_copied_or_that_a_reward_reads_is_refused():
    cart = Cart()
    TOOLS.register_module(module_name="add", module_cls=cart.add)
    REWARDS.register_module(module_name="full", module_cls=lambda completions: [len(cart.items)] * len(completions))
    with pytest.raises(ConfigError, match="'full' reads the object of the tool 'add'"):
        Table(tools=["add"], rewards=["full"])
    cart.items.append("x" * 2**21)
    with pytest.raises(StepNotTaken, match="Make its class an environment"):
        Table(tools=["add"]).play([[call("add", item="a"), DONE]])


def with_action(action, **members):
    """Return an environment whose one tool returns `action(self)`."""

    def act(self) -> str:
        """Acts."""
        return action(self)

    return type("Acting", (Counter,), {"act": act, **members})


def thread_name():
    return "main" if threading.current_thread() is threading.main_thread() else "other"


def test_draws_depend_on_the_episode_alone_and_a_group_has_one_task():
    def draw(self):
        return [random.random(), random.randint(0, 10**9), np.random.rand()]

    def reset(self, **row):
        self.counter = self.target = 0
        return f"{random.random()} {np.random.rand()} {torch.rand(1)}"

    def draws(on_threads, rows, step=0):
        environment = with_action(draw, reset=reset)
        environment.act.runs_in_threads = on_threads
        rollouts = table_of(environment).play([[call("act"), DONE]] * 2, rows, step)
        return [one.prompt[0]["content"] for one in rollouts.episodes], [texts[0] for texts in results(rollouts)]

    random.seed(1)
    tasks, drawn = draws(False, [{}, {}])
    assert random.random() == random.Random(1).random()
    assert tasks[0] == tasks[1] != tasks[2] == tasks[3]
    assert len(set(drawn)) == 4
    assert draws(True, [{}]) == (tasks[:2], drawn[:2])
    assert draws(False, [{}], step=1)[0] != tasks[:2]


def with_database(self):
    time.sleep(0)
    self.database.execute("SELECT 1")
    return thread_name()


def with_alarm(self):
    time.sleep(0)
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    return thread_name()


def with_output(self):
    with contextlib.redirect_stdout(io.StringIO()):
        time.sleep(0)
    return thread_name()


@pytest.mark.parametrize(
    ("action", "members", "thread"),
    [
        (lambda self: thread_name(), {}, "main"),
        (lambda self: time.sleep(0) or thread_name(), {}, "other"),
        (lambda self: time.sleep(0) or thread_name(), {"runs_in_threads": False}, "main"),
        (lambda self: time.sleep(randint(0, 0)) or thread_name(), {}, "main"),
        (with_database, {"__init__": lambda self: setattr(self, "database", sqlite3.connect(":memory:"))}, "main"),
        (with_alarm, {}, "main"),
        (with_output, {}, "main"),
    ],
)
def test_a_function_that_waits_gets_a_thread_unless_it_needs_the_main_one(action, members, thread):
    assert results(table_of(with_action(action, **members)).play([[call("act"), DONE]])) == [[thread]]


def test_a_function_that_is_seen_to_wait_moves_to_threads():
    environment = with_action(lambda self: threading.Event().wait(0.2) or thread_name())
    assert results(table_of(environment).play([[call("act"), DONE]] * 3)) == [["main"], ["other"], ["other"]]


@pytest.mark.parametrize("is_async", [False, True])
def test_no_episode_waits_for_another(is_async):
    """The first episode's only call returns once the second has had all its turns."""
    finished = threading.Event()

    def plain(self):
        while self.target == "slow" and not finished.is_set():
            time.sleep(0.001)
        return "ok"

    async def awaiting(self):
        while self.target == "slow" and not finished.is_set():
            await asyncio.sleep(0.001)
        return "ok"

    environment = with_action(awaiting if is_async else plain, close=lambda self: finished.set())
    rollouts = table_of(environment, timeout=5).play([[call("act")] * 3 + [DONE]], [{"target": "slow"}, {}])
    assert results(rollouts) == [["ok"] * 3] * 2


def test_chdir_lasts_for_its_episode_only():
    def reset(self, target):
        self.counter = self.target = 0
        os.mkdir(target)
        os.chdir(target)

    before = Path.cwd()
    environment = with_action(lambda self: Path.cwd().name, reset=reset)
    assert results(table_of(environment).play([[call("act"), DONE]], [{"target": "a"}, {"target": "b"}])) == [
        ["a"],
        ["b"],
    ]
    assert Path.cwd() == before


@pytest.mark.slow
def test_an_episode_with_a_fault_is_in_no_baseline_and_no_denominator(make, saved):
    class Flaky(Dice):
        def get_reward(self):
            value = random.random()
            assert value > 0.25
            return value

    options = {"train.rollout": online.ROLLOUT | {"environment": Flaky}, "train.max_iters": 1}
    options |= {"train.optimizer.options.grad_clip": None, "train.loss.mask_truncated_completions": False}
    _, gradients = first_step(trainer := make("grpo", online.prompts(3), options))
    lines = online.rollouts(trainer.work_dir)
    sound = [line for line in lines if "fault" not in line]
    assert 0 < len(lines) - len(sound) == round(read_log(trainer.work_dir)[0]["fault_share"] * len(lines))
    model = oracle.load(saved())
    terms = []
    for line in sound:
        group = [other["reward"] for other in sound if other["row"] == line["row"]]
        advantage = (line["reward"] - np.mean(group)) / (np.std(group, ddof=1) + 1e-4) if len(group) > 1 else 0.0
        terms.append(-advantage * online.token_logps(model, line["prompt_ids"], line["completion_ids"]))
    oracle.assert_tensors_match(gradients, oracle.gradients(torch.cat(terms).mean(), model))


@pytest.mark.slow
def test_a_run_that_a_dead_server_has_stopped_resumes_as_if_nothing_had_happened(make, monkeypatch):
    monkeypatch.setattr("framework.rl.play.RETRY_SECONDS", (0,))
    answers = []

    class Remote(Dice):
        def reset(self, **row):
            if not (answers and answers.pop()):
                raise ConnectionRefusedError
            return super().reset()

    def train(work_dir, resets):
        answers[:] = [True] * resets
        options = {"train.rollout": online.ROLLOUT | {"environment": Remote}, "train.max_iters": 3}
        trainer = make(
            "grpo", online.prompts(4), options | {"train.dataloader.global_batch_size": 2}, work_dir=work_dir
        )
        trainer.train()
        return trainer.model.state_dict(), list(map(without_timings, read_log(work_dir)))

    with pytest.raises(StepNotTaken, match="'reset' of the environment Remote raised ConnectionRefusedError"):
        train("stopped", 13)
    assert len(read_log("stopped")) == 1
    resumed, whole = train("stopped", 16), train("whole", 24)
    assert resumed[1] == whole[1]
    torch.testing.assert_close(resumed[0], whole[0], rtol=0, atol=0)


def test_a_text_from_reset_that_the_memory_plan_has_not_allowed_for_names_its_key():
    wordy = type("Wordy", (Guess,), {"reset": lambda self: " the" * 50})
    with pytest.raises(StepNotTaken, match=r"Raise train\.rollout\.max_reset_tokens"):
        table_of(wordy, max_reset_tokens=40).play([[assistant("5")]])
    assert table_of(wordy).play([[assistant("5")]]).scores.total.tolist() == [1]


def test_step_gets_the_reply_in_the_form_that_it_reads():
    def as_dict(self, message: dict):
        return f"{type(message).__name__} {message['role']}"

    steps = [as_dict, lambda self, message: message.upper(), lambda self, message: message["content"]]
    tables = (table_of(type("Echo", (Counter,), {"step": step})) for step in steps)
    assert [results(table.play([[DONE]]))[0] for table in tables] == [["dict assistant"], ["DONE."], ["Done."]]


def test_a_step_that_stops_lets_each_close_run_once_and_to_its_end(monkeypatch):
    monkeypatch.setattr("framework.rl.play.RETRY_SECONDS", ())
    closed = []

    async def act(self):
        if self.target == "dead":
            raise ConnectionResetError
        await asyncio.sleep(60 if self.target == "calling" else 0)

    async def close(self):
        await asyncio.sleep(0.2 if self.target == "closing" else 0.02)
        closed.append(self.target)

    rows = [{"target": target} for target in ("calling", "closing", "dead")]
    with pytest.raises(StepNotTaken):
        table_of(with_action(act, close=close)).play([[call("act"), DONE]], rows)
    assert sorted(closed) == ["calling", "closing", "dead"]


def test_the_choice_of_a_thread_is_read_through_a_partial():
    def where(prefix: str) -> str:
        """Names the thread.

        Args:
            prefix: What to put first.
        """
        return prefix + thread_name()

    tool = functools.update_wrapper(functools.partial(where), where, updated=())
    where.runs_in_threads = True
    TOOLS.register_module(module_cls=tool)
    assert results(Table(tools=["where"]).play([[call("where", prefix="on "), DONE]])) == [["on other"]]
