"""`espalier sample --replies`: the lines, the summary, and what passes."""

import itertools
import os
from pathlib import Path
from statistics import fmean

import pytest

from framework import ENVIRONMENTS, REWARDS, TOOLS
from framework.sampling.passing import PassRule, pass_at
from tests.support.runs import assistant, user

END = "<|im_end|>"
ROWS = [{"prompt": f"What is {number}?", "solution": str(number)} for number in range(1, 5)]


def call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>{END}'


class Counter:
    def reset(self, solution, **row):
        self.count = 0
        self.goal = int(solution)
        return " Count to it."

    def add(self, amount: int) -> int:
        """Adds to the count.

        Args:
            amount: How much.
        """
        self.count += amount
        return self.count

    def get_reward(self):
        return float(self.count == self.goal)


def test_listed_rows_are_scored_in_order_without_weights_or_a_work_folder(sample, no_weights):
    @REWARDS.register_module(module_name="noisy")
    def noisy(completions):
        print("judging")
        os.write(1, b"judging\n")
        return [0.5] * len(completions)

    # The model's generation config stops at </s>, and the template at the other token.
    replies = [(3, ["3</s>", f"4{END}"]), (1, [f"1{END}\n", "7"]), (4, []), (1, [f"no{END}", ""])]
    options = {"train.rewards": ["exact-match", {"type": "noisy", "weight": 0.2}], "train.rollout.max_new_tokens": 2}
    summary, lines, errors = sample(ROWS, replies=replies, options=options)
    assert [(line["row"], line["sample"], line["truncated"], line["passed"]) for line in lines] == [
        *[(1, 1, False, True), (1, 2, True, False), (1, 3, False, False), (1, 4, True, False)],
        *[(3, 1, False, True), (3, 2, False, False)],
    ]
    assert lines[4]["messages"] == [user("What is 3?"), assistant("3")]
    assert (lines[0]["reward"], lines[0]["rewards"]) == (1.1, {"exact-match": 1, "noisy": 0.5})
    assert summary["reward"] == pytest.approx(2 / 6 + 0.1)
    assert {key: value for key, value in summary.items() if "@" in key} == {"pass@1": 0.375, "pass@2": 0.75}
    assert "1 replies are longer than train.rollout.max_new_tokens" in errors
    assert sorted(os.listdir()) == ["cache", "job.json", "out.jsonl", "replies.jsonl", "rows.jsonl"]


@pytest.mark.parametrize(("samples", "passed"), [(5, 0), (5, 1), (6, 3), (4, 4)])
def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass(samples, passed):
    outcomes = [True] * passed + [False] * (samples - passed)
    for k in range(1, samples + 1):
        assert pass_at(k, samples, passed) == pytest.approx(fmean(map(any, itertools.combinations(outcomes, k))))


@pytest.mark.parametrize(
    ("weights", "rewards", "flags", "expected"),
    [
        ({"right": 1, "form": 0.2}, [1, 0], {}, True),
        ({"right": 1, "form": 0.9}, [0, 5], {}, False),
        ({"right": 1, "form": 1}, [1, 0], {}, False),
        ({"right": 0.1, "length": 2}, [1, -1], {}, True),
        ({"right": 1, "rude": -3}, [1, 1], {}, True),
        ({"right": 2, "other": 1}, [None, 1], {}, True),
        ({"right": 1}, [-1], {}, False),
        ({"right": 1}, [0.9], {}, False),
        ({"right": 1}, [sum([0.1] * 3, 0.7) - 1e-12], {}, True),
        ({"right": 1}, [0.9], {"threshold": 0.8}, True),
        ({"right": 1, "form": 1}, [1, 0], {"names": ["right"]}, True),
        ({"right": 1, "rude": -3}, [1, 1], {"names": ["reward"]}, False),
        ({"length": 1}, [0], {}, None),
        ({"length": 1}, [0], {"threshold": 0}, True),
    ],
)
def test_the_heaviest_reward_with_a_full_mark_decides_a_pass(weights, rewards, flags, expected):
    rule = PassRule.choose(weights, ["length"], **{"names": [], "threshold": None, **flags})
    total = sum(weight * (value or 0) for weight, value in zip(weights.values(), rewards, strict=True))
    assert rule(total, dict(zip(weights, rewards, strict=True))) is expected


def test_turns_drive_an_environment_and_a_fault_is_no_failure(sample, templated, no_weights):
    ENVIRONMENTS.register_module(module_name="counter", module_cls=Counter)

    @TOOLS.register_module()
    def fragile(level: int) -> int:
        """Fails at 0.

        Args:
            level: How well it works.
        """
        return level or undefined  # noqa: F821

    add, done = call("add", '{"amount": 1}'), f"Done.{END}"
    works, breaks = (call("fragile", f'{{"level": {level}}}') for level in (1, 0))
    replies = {2: [[add, add, done], [add, done, done], [works], [works, done], [breaks, done]]}
    rollout = {"environment": "counter", "tools": ["fragile"]}
    options = {"model.name_or_path": templated("qwen3"), "train.rewards": None, "train.rollout": rollout}
    summary, lines, errors = sample(ROWS, replies=replies, options=options)
    assert [message["content"] for message in lines[0]["messages"]] == [
        *["What is 2? Count to it.", "", "1", "", "2", "Done."]
    ]
    assert [tool["function"]["name"] for tool in lines[0]["tools"]] == ["fragile", "add"]
    assert [line["reward"] for line in lines] == [1, 0, 0, 0, None]
    assert [line["truncated"] for line in lines] == [False, False, True, False, False]
    assert "NameError" in lines[4]["fault"]
    assert [summary[key] for key in ("pass@1", "pass@4", "pass@5", "faulted")] == [0.25, 1, None, 1]
    assert "1 replies have turns that were not used" in errors
    assert "1 replies have too few turns" in errors


def test_every_bad_line_is_named_before_anything_is_written(sample):
    rows = [*ROWS, {"prompt": "long " * 50, "solution": "5"}]
    replies = [
        (0, ["a"]),
        (9, ["a"]),
        (5, ["a"]),
        (1, "a"),
        (1, [{"content": "a"}]),
        (1, [f"a{END}b{END}"]),
        (None, []),
    ]
    options = {"preprocessor": {"max_length": 100, "overflow": "drop"}}
    errors = sample(rows, replies=replies, options=options, status=2)
    expected = "counted from 1", "has no row 9", "is left out", "should be a list", "should be text", "goes on", "'row'"
    for number, words in enumerate(expected, 1):
        assert words in errors.partition(f"replies.jsonl, line {number}: ")[2].partition("\n  - ")[0]
    assert not list(Path().glob("*out*"))


def test_validation_rows_have_the_numbers_of_their_own_set(sample):
    Path("val.jsonl").write_text('{"prompt": "Nine?", "solution": "9"}\n')
    options = {"dataset.val": {"a": "val.jsonl", "b": "rows.jsonl"}}
    replies = {1: [f"9{END}"]}
    assert "It has: train, val.a, val.b" in sample(ROWS, "--split", "val", replies=replies, options=options, status=2)
    assert sample(ROWS, "--split", "val.a", replies=replies, options=options)[0]["reward"] == 1
    options = {"dataset.val": "val.jsonl", "dataset.train": None}
    assert sample(ROWS, "--split", "val", "--overwrite", replies=replies, options=options)[0]["reward"] == 1


def test_a_config_without_rewards_is_refused(sample):
    assert "sft-trainer has no rewards" in sample(ROWS, options={"train.type": "sft-trainer"}, status=2)


def test_a_reward_judges_only_its_rows_and_a_row_needs_a_judge(sample, no_weights):
    @REWARDS.register_module(module_name="has")
    def has(completions, answer):
        return [float(one in text) for text, one in zip(completions, answer, strict=True)]

    rows = [
        {"task": "math", "prompt": "2+2?", "solution": "4", "answer": None},
        {"task": "qa", "prompt": "Where?", "solution": None, "answer": "Oslo"},
    ]
    rewards = [{"type": "math", "rows": {"task": "math"}}, {"type": "has", "rows": {"task": ["qa", "trivia"]}}]
    arguments = {"replies": {1: [f"4{END}"], 2: [f"In Oslo{END}"]}, "options": {"train.rewards": rewards}}
    errors = sample([rows[0], rows[1] | {"task": "QA"}], status=2, **arguments)
    assert 'no reward judges a row with {"task": "QA"}' in errors
    _, lines, _ = sample(rows, **arguments)
    assert [line["rewards"] for line in lines] == [{"math": 1, "has": None}, {"math": None, "has": 1}]


def test_one_of_the_rewards_that_judge_the_solution_is_enough_to_pass(sample, no_weights):
    rows = [{"prompt": "1/4+1/4?", "solution": r"Adding gives $\boxed{\frac{1}{2}}$."}]
    options = {"train.rewards": ["math", "exact-match"]}
    _, lines, _ = sample(rows, replies={1: [f"0.5{END}", f"2{END}"]}, options=options)
    assert [line["passed"] for line in lines] == [True, False]


def test_a_result_that_no_turn_answers_is_not_scored(sample, templated, no_weights):
    @REWARDS.register_module(module_name="ends-with-result")
    def ends_with_result(completions):
        return [float(one[-1]["role"] == "tool") for one in completions]

    ENVIRONMENTS.register_module(module_name="counter", module_cls=Counter)
    options = {
        "model.name_or_path": templated("qwen3"),
        "train.rewards": ["ends-with-result"],
        "train.rollout.environment": "counter",
    }
    _, (line,), _ = sample(ROWS, replies={1: [call("add", '{"amount": 1}')]}, options=options)
    assert (line["rewards"]["ends-with-result"], line["messages"][-1]["role"]) == (0, "tool")
