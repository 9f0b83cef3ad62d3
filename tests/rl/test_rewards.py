"""Reward functions: what they are given, how their failures end a run, and the built-in ones."""

import asyncio
import time

import pytest
import torch
import trl.rewards
from transformers import AutoConfig, AutoModelForSequenceClassification

from framework import REWARDS
from framework.core.errors import ConfigError, DataError, StepNotTaken, UserError
from framework.rl.rewards.base import build_reward
from tests.support import online, tiny
from tests.support.runs import assistant, logged, user


@pytest.fixture
def train(make):
    def run(rewards, rows=None, **options):
        for function in filter(callable, rewards):
            REWARDS.register_module(module_cls=function, force=True)
        settings = {
            "train.rewards": [getattr(one, "__name__", one) for one in rewards],
            "train.rollout": online.ROLLOUT | {"patience": None},
        }
        settings |= {"train.dataloader": {"global_batch_size": 2, "shuffle": False}}
        (trainer := make("grpo", rows or online.prompts(2), settings | options)).train()
        return trainer

    return run


def test_functions_get_what_trl_gives_them(train):
    seen = {}

    def plain(completions, **others):
        seen.update(others, completions=[*completions])
        others["log_metric"]("mine", 2)
        others["log_metric"]("step", 55)
        others["log_extra"]("note", torch.arange(8))
        completions.clear()
        return torch.arange(8)

    async def waiting(completions, solution, factor):
        await asyncio.sleep(0)
        return [None if one == "0" else factor for one in solution]

    REWARDS.register_module(module_cls=waiting)
    rewards = [plain, {"type": "waiting", "factor": 3, "weight": 0.5}, trl.rewards.think_format_reward]
    trainer = train([*rewards, trl.rewards.accuracy_reward])
    lines = online.rollouts(trainer.work_dir)
    assert seen["prompts"] == [row["prompt"] for row in online.prompts(2) for _ in range(4)]
    assert seen["completions"] == [[assistant(line["completion"])] for line in lines]
    assert seen["completion_ids"] == [line["completion_ids"] for line in lines]
    assert (seen["solution"], seen["trainer_state"].max_steps) == (["0"] * 4 + ["1"] * 4, 1)
    assert [line["reward"] - line["rewards"]["accuracy_reward"] for line in lines] == [0, 1, 2, 3, 5.5, 6.5, 7.5, 8.5]
    assert [line["note"] for line in lines] == list(range(8))
    assert (logged(trainer, "step"), logged(trainer, "logged/step")) == ([1], [55])
    assert (logged(trainer, "mine"), logged(trainer, "rewards/waiting")) == ([2], [3])


def test_text_prompts_give_text_and_a_rows_answer_is_its_solution(train):
    seen = []

    def record(prompts, completions, solution):
        seen.extend(zip(prompts, map(type, completions), solution, strict=True))
        return [0] * len(prompts)

    train([record], [{"question": "Why?", "answer": 7}, {"messages": [user("How?"), assistant("So.")]}])
    assert seen[::4] == [("Why?", str, 7), ([user("How?")], list, "So.")]


def named(completions, level, **columns): ...


def subscripted(completions, **columns):
    return columns["level"]


@pytest.mark.parametrize("function", [named, subscripted])
def test_a_missing_column_is_named_before_weights_load(function, train, no_weights):
    with pytest.raises(DataError, match="field 'level' is missing"):
        train([function])


def test_a_column_can_be_renamed_for_a_function(train):
    rows = [{"prompt": "a", "grade": 2}, {"prompt": "b", "grade": 4}]
    assert logged(train([subscripted], rows, **{"dataset.columns": {"level": "grade"}}), "reward") == [3]


def _hang():
    while True:
        try:  # noqa: SIM105
            time.sleep(60)
        except Exception:
            pass


FAULTS = {
    "raises": (lambda: 1 / 0, r"raised ZeroDivisionError .* at .*test_rewards.py, line \d+, on .*row 4\."),
    "hangs": (_hang, r"raised TimeoutError .*train.rollout.timeout.* on .*row 4\."),
    "nan": (lambda: float("nan"), r"returned nan, .* on .*row 4\."),
    "text": (lambda: "1", r"returned '1', .* on .*row 4\."),
}


@pytest.mark.slow_except("raises")
@pytest.mark.parametrize("fault", [*FAULTS, "count", "async"])
def test_a_failure_names_the_function_and_the_row_and_loses_no_step(fault, train):
    def judge(solution, completion_ids):
        if fault == "count":
            return [0.0] * (7 if "3" in solution else 8)
        return [FAULTS[fault][0]() if one == "3" else ids[0] for one, ids in zip(solution, completion_ids, strict=True)]

    if fault == "async":

        async def judge(solution):
            await asyncio.sleep(60 if "3" in solution else 0)
            return [0] * len(solution)

    options = {"train.work_dir": "run", "train.rollout.timeout": 0.3}
    message = FAULTS.get(fault.replace("async", "hangs"), (None, r"returned 7 rewards[\s\S]*row 4"))[1]
    with pytest.raises(StepNotTaken, match=f"'judge' {message}"):
        train([judge], online.prompts(6), **options)
    if fault not in ("raises", "hangs"):  # The same class of error leads to the same checkpoint.
        return

    def judge(solution):
        return [0] * len(solution)

    with pytest.raises(UserError, match=r"code: .*judge"):
        train([judge], online.prompts(6), **options)
    trainer = train([judge], online.prompts(6), **options, **{"train.resume_despite": "code"})
    assert logged(trainer, "first_step", "start") == [1, 2]


@pytest.mark.parametrize(
    ("section", "cases"),
    [
        (
            {"type": "math"},
            [
                (r"So \boxed{0.5}.", r"\frac{1}{2}", 1),
                ("She has 1,200 clips.", "48 + 24 = <<48+24=72>>72\n#### 1,200!!!", 1),
                ("The answer is 72", "The total is 72.", 1),
                (r"\boxed{2}", r"2\sqrt{3}", 0),
                (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", 1),
                ("<think>7</think>8", 7, 0),
                ("<think>It is 7", 7, 0),
                ("7", None, None),
                ("It is 3, or <answer>4</answer>", "4", 1),
                (r"2\sqrt{2}", r"2\sqrt{2}", 1),
                (r"2\sqrt{2}", "2", 0),
                ("1,200.", 1200, 1),
                (r"\boxed{0.00001}", 1e-5, 1),
                (r"\boxed{e-5}", 1e-5, 0),
                (r"\boxed{4}", ["4", "5"], 1),
                (r"\boxed{5}", "#### Step 1\n\\boxed{5}\n#### Check\n2+1=3", 1),
            ],
        ),
        ({"type": "exact-match"}, [(" Oslo\n", "Oslo", 1), ("oslo", "Oslo", 0), ("7", 7, 1), ("b", ["a", "b"], 1)]),
        ({"type": "exact-match"}, [("4", 4.0, 1), ("4.0", "4", 1), ("four", 4, 0), ("true", True, 1), ("1", True, 0)]),
        (
            {"type": "exact-match", "pattern": "<a>(.*?)</a>", "ignore_case": True},
            [("<a>x</a> <a>oslo</a>", "Oslo", 1), ("Oslo", "Oslo", 0)],
        ),
    ],
)
def test_answers_are_compared_with_solutions(section, cases):
    completions, solutions, expected = zip(*cases, strict=True)
    assert build_reward(section)(completions=completions, solution=solutions) == list(expected)


def test_a_function_sees_the_epoch_advance(train):
    epochs = []

    def scheduled(completions, trainer_state):
        epochs.append(trainer_state.epoch)
        return [0] * len(completions)

    train([scheduled], online.prompts(4), **{"train.max_epochs": 2})
    assert epochs == [0, 0.5, 1, 1.5]


def test_a_pattern_sees_reasoning_that_was_parsed():
    completions = [[{"reasoning_content": "hm", "content": "4"}], [{"content": "4"}]]
    assert build_reward({"type": "regex", "pattern": r"^<think>.*</think>\s*4"})(completions=completions) == [1, 0]


def test_a_schema_judges_numbers_as_they_are_written():
    schema = {"$ref": "#/$defs/price", "$defs": {"price": {"type": "number", "multipleOf": 0.01}}}
    texts = ["0.07", "3", "0.075", "1e999", "9" * 400]
    assert build_reward({"type": "json-schema", "schema": schema})(completions=texts) == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": {"$ref": "#/$defs/no"}}}, "has no part"),
        ({"name": "x", "schema": {}}, "all JSON would fit"),
    ],
)
def test_a_schema_that_cannot_judge_is_refused(schema, message):
    with pytest.raises(ValueError, match=message):
        build_reward({"type": "json-schema", "schema": schema})


def test_the_rewards_of_form():
    schema = {"type": "object", "required": ["a"], "properties": {"a": {"type": "number"}}}
    texts = ['{"a": 1}', '```json\n{"a": 1}\n```', '{"a": "1"}', '{"a": NaN}', 'Sure: {"a": 1}', "[" * 10**5]
    assert build_reward({"type": "json-schema", "schema": schema})(completions=texts) == [1, 1, 0, 0, 0, 0]
    assert build_reward({"type": "regex", "pattern": "^a.b$"})(completions=["a\nb", "xa b"]) == [1, 0]
    ids = [[0] * length for length in range(1, 14)]
    ours = build_reward({"type": "length-penalty", "max_tokens": 10, "free_tokens": 6})(completion_ids=ids)
    assert ours == trl.rewards.get_soft_overlong_punishment(10, 4)(ids)


def test_a_reward_model_gives_plain_transformers_score(train, saved):
    config = AutoConfig.from_pretrained(saved(), num_labels=1)
    (model := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained("judge")
    (tokenizer := tiny.tokenizer()).save_pretrained("judge")
    trainer = train([{"type": "reward-model", "name_or_path": "judge"}])
    for line in online.rollouts(trainer.work_dir):
        messages = [user(line["question"]), assistant(line["completion"])]
        score = model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item()
        assert line["reward"] == pytest.approx(score, abs=1e-6)
    with pytest.raises(ConfigError, match="no sequence classifier with one label"):
        train([{"type": "reward-model", "name_or_path": saved()}])
