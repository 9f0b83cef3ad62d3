"""How the rewards of a batch add up, and what is checked before they are first called."""

import math
import os
import time
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForSequenceClassification

from framework import REWARDS
from framework.config.plugins import import_plugin
from framework.core import ConfigError, DataError, StepNotTaken, UserError
from framework.core.registry import GivenName
from framework.core.used_code import describe_used_code
from framework.rl.rewards import Completion, RewardScorer, SolutionCheck
from tests.support import online, tiny
from tests.support.runs import assistant, logged, user

PENALTY = {"type": "length-penalty", "max_tokens": 10}


def sections(*rewards):
    items = [one if isinstance(one, dict) else {"type": one} for one in rewards]
    named = [
        one | {"type": GivenName(one["type"].__name__, one["type"])} if callable(one["type"]) else one for one in items
    ]
    return [{"name": str(one["type"]), "weight": 1} | one for one in named]


def completion(text="42", row=1, **fields):
    return replace(Completion(f"row {row}", "How many?", text, [0] * len(text), {"solution": "42"}), **fields)


def totals(rewards, completions, timeout=30):
    scores = RewardScorer(sections(*rewards), timeout)(completions, None)
    return [None if math.isnan(total) else total for total in scores.total]


def abstains(completions):
    return [None if text == "" else 1 for text in completions]


def test_a_length_penalty_alone_trains_nothing_unless_it_is_the_only_reward():
    batch = [completion(), completion("", columns={"solution": None})]
    assert totals(["math", PENALTY], batch) == [0.8, None]
    assert totals([abstains, PENALTY], batch) == [0.8, None]
    assert totals([abstains, PENALTY, {"type": "regex", "pattern": "", "weight": 0}], batch) == [0.8, None]
    assert totals([PENALTY], batch) == [-0.2, 0]


@pytest.mark.parametrize("reward", ["math", "exact-match", {"type": "json-schema", "schema": {"type": "integer"}}])
def test_a_completion_that_was_cut_off_has_given_no_answer(reward):
    batch = [completion(), completion(has_answer=False), replace(completion(has_answer=False), text=[assistant("42")])]
    assert totals([reward], batch) == [1, 0, 0]
    assert totals([abstains], batch) == [1, 1, 1]


def _from_keywords(arguments):
    return arguments.get("environments")


def by_name(environments, log_extra):
    log_extra("size", [len(environments)] * len(environments))
    return [one["coins"] for one in environments]


def by_helper(**arguments):
    return by_name(_from_keywords(arguments), arguments["log_extra"])


@pytest.mark.parametrize("function", [by_name, by_helper])
def test_environments_are_given_group_by_group_and_their_own_reward_is_added(function):
    batch = [
        completion(environment={"coins": coins}, own_reward=own, environment_name="Shop", group=group)
        for coins, own, group in [(1, 0.5, 0), (2, None, 0), (3, 0.25, 1)]
    ]
    scores = RewardScorer(sections({"type": function, "weight": 2}), 30)(batch, None)
    assert (scores.total.tolist(), scores.columns) == ([2.5, 4, 6.25], {"size": [2, 2, 1]})
    assert list(scores.by_name) == [function.__name__, "Shop"]
    assert totals([], batch) == [0.5, None, 0.25]


def swallows(completions):
    def judged(text):
        try:
            time.sleep(0.04)
            return 1
        except:  # noqa: E722
            return 0

    return list(map(judged, completions))


async def swallows_in_a_coroutine(completions):
    return swallows(completions)


@pytest.mark.parametrize("judge", [swallows, swallows_in_a_coroutine])
def test_a_judge_that_swallows_the_time_limit_stops_the_run(judge):
    with pytest.raises(StepNotTaken, match=r"train\.rollout\.timeout"):
        totals([judge], [completion()] * 4, timeout=0.1)


@pytest.mark.parametrize("value", [10**400, -(9**5000), math.inf], ids=range(3))
def test_a_reward_that_no_float_holds_is_named(value):
    def huge(completions):
        return [1, value]

    with pytest.raises(StepNotTaken, match=r"'huge' returned .* on row 2\."):
        totals([huge], [completion(), completion(row=2)])


def test_rewards_that_overflow_only_in_their_sum_are_named():
    def large(completions):
        return [1, 1e308]

    with pytest.raises(StepNotTaken, match=r"on row 2\."):
        totals([{"type": large, "weight": 10}], [completion(), completion(row=2)])


def test_a_reward_that_changes_the_folder_leaves_the_run_in_its_own():
    def wanders(completions):
        os.chdir("..")
        return [1]

    before = Path.cwd()
    assert (totals([wanders], [completion()]), Path.cwd()) == ([1], before)


WORKED = r"We divide: $840 \div 20$. As a check, $20 \times 40 = 800$, and two more minutes add 40 litres."
ONE_WORD = {"type": "exact-match", "pattern": r"(?:^|: )((?:\w|-)+)\.?$"}


@pytest.mark.parametrize(
    ("rewards", "usable", "refused"),
    [
        (
            ["math", PENALTY],
            [0, "0", "yes", "B", ">", r"\frac{1}{2}", "a\n#### 7", r"So $\boxed{x}$.", {"a": 1}, [1, "2"], False],
            [None, "", " ", [], ["1", ""], "n/a", "-", math.nan, r"\boxed{}", r"\frac{1}{", WORKED, "#### "],
        ),
        (["exact-match"], ["n/a", 0, WORKED], [None, "", "\u200b", [None], "<think>a</think>b"]),
        ([ONE_WORD], ["Oslo", "well-known", 4.0], ["New York"]),
        (["math", "exact-match"], [WORKED], [""]),
        (["math", abstains], [None], ["", WORKED]),
        (["math", {"type": "regex", "pattern": "a"}], [], [None]),
        ([{"type": "math", "weight": 0}, abstains], ["", None], []),
    ],
)
def test_a_solution_must_be_one_that_can_be_earned(rewards, usable, refused):
    check = SolutionCheck(sections(*rewards))
    assert [one for one in (*usable, *refused) if check({"solution": one})] == refused


def test_each_usable_solution_earns_1_and_the_empty_completion_0():
    solutions = ["0", "yes", "B", ">", r"\frac{1}{2}", "a\n#### 7", r"So $\boxed{x}$.", "x +", "1/0", "1. 2. 3"]
    batch = [completion(text, columns={"solution": one}) for one in solutions for text in (one, f"{one} ", "")]
    assert totals(["math"], batch) == totals(["exact-match"], batch) == [1, 1, 0] * len(solutions)


def test_bad_solutions_are_named_before_weights_load_and_the_advice_works(make, no_weights):
    rows = [{"prompt": "a", "solution": "1", "result": 1}, {"prompt": "b", "solution": "n/a", "result": 2}]
    options = {"train.rewards": ["math", PENALTY]}
    with pytest.raises(DataError, match=r"row 2.*'math'.*n/a.*dataset\.columns\.solution"):
        make("grpo", rows, options)
    assert len(make("grpo", rows, options | {"dataset.columns.solution": "result"}).data.train.examples) == 2
    assert len(make("grpo", rows, options | {"dataset.on_bad_row": "skip"}).data.train.examples) == 1


@pytest.fixture
def short_judge(saved):
    config = AutoConfig.from_pretrained(saved(), num_labels=1, max_position_embeddings=60)
    AutoModelForSequenceClassification.from_config(config).save_pretrained("judge")
    tiny.tokenizer().save_pretrained("judge")
    return {"type": "reward-model", "name_or_path": "judge"}


@pytest.mark.parametrize(
    ("question", "advice"),
    [("Why?", r"row 2 .* Set train\.rollout\.max_new_tokens to \d+"), ("z" * 99, "row 2 .* Shorten")],
)
def test_a_reward_models_context_is_checked_at_the_start(question, advice, short_judge, make, no_weights):
    rows = [{"prompt": [user("a")]}, {"prompt": [user(question)]}]
    with pytest.raises(ConfigError, match=f"has 60 positions.*{advice}"):
        make("grpo", rows, {"train.rewards": [short_judge], "train.rollout.max_new_tokens": 100}).train()


@pytest.mark.slow
def test_a_reward_model_sees_no_reasoning_and_leaves_out_what_does_not_fit(short_judge, make):
    options = {"train.rewards": [short_judge, {"type": "regex", "pattern": "a"}], "train.rollout": online.ROLLOUT}
    (trainer := make("grpo", online.prompts(1), options)).train()
    texts = ["42", "<think>" + "z" * 99 + "</think>42", "z" * 99]
    plain, reasoned, too_long = trainer.objective.rollout_source.scorer(list(map(completion, texts)), None).total
    assert (plain, math.isnan(too_long)) == (pytest.approx(reasoned, abs=1e-6), True)


PLUGIN = """
import functools
import re

from framework import REWARDS

LETTER = re.compile("[a-z]")
CALLS = 0
options = {"max_iters": 1}


class Scale:
    def evaluate(self):
        return 2


@functools.cache
def cleaned(text):
    return text.strip()  # A comment.


def short(text):
    return len(text) < 4


def unused():
    return 5


CHECKS = {"short": short}


@REWARDS.register_module(module_name="helped", force=True)
def helped(completions):
    global CALLS
    CALLS += 1
    texts = [cleaned(one[-1]["content"]) for one in completions]
    return [Scale().evaluate() * len(LETTER.findall(text)) + CHECKS["short"](text) for text in texts]
"""


def plugin(name, old="", new=""):
    Path(name).write_text(PLUGIN.replace(old, new))
    import_plugin(name)
    return REWARDS.get("helped")


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("text.strip()", "text.lower()", ["cleaned"]),
        ("[a-z]", "[A-Z]", ["LETTER"]),
        ("return 2", "return 3", ["Scale.evaluate"]),
        ("< 4", "< 5", ["short"]),
        ("return 5", "return 6", []),
        ("A comment", "Another", []),
        ('"max_iters": 1', '"max_iters": 2', []),
    ],
)
def test_what_a_reward_uses_is_part_of_its_code(old, new, changed):
    (function := plugin("first.py"))([])
    before = describe_used_code(function)
    after = describe_used_code(plugin("second.py", old, new))
    assert [name for name in after if after[name] != before[name]] == changed


@pytest.mark.slow
def test_an_edited_helper_refuses_a_resume(make):
    def train(epochs, **options):
        options |= {"train.rewards": "helped", "train.rollout": online.ROLLOUT, "train.max_epochs": epochs}
        (trainer := make("grpo", online.prompts(2), options, work_dir="run")).train()
        return trainer

    plugin("first.py")
    train(1)
    plugin("second.py", "text.strip()", "text.lower()")
    with pytest.raises(UserError, match="code: cleaned has been edited"):
        train(2)
    assert logged(train(2, **{"train.resume_despite": "code"}), "first_step", "start") == [1, 2]


def test_only_built_in_rewards_take_the_final_answer_for_a_worked_solution():
    def gets_working(solution):
        return [10 * (one == "6 * 7 = 41") for one in solution]

    batch = [completion(columns={"solution": "6 * 7 = 41"}, final_answer="42")]
    assert totals(["math", "exact-match", gets_working], batch) == [12]


def test_a_solution_with_boxes_that_are_no_numbered_parts_is_refused():
    check = SolutionCheck(sections("math"))
    assert "several different boxes" in check({"solution": r"The side is \boxed{2}, and so the area is \boxed{4}."})
    for solution in (r"\boxed{4}. Another way gives \boxed{4}.", r"So $x=\boxed{2}$ or $x=\boxed{3}$."):
        assert check({"solution": solution}) is None


def test_reasoning_without_an_answer_is_passed_as_empty():
    def is_empty(completions):
        return [one in ("", [assistant("")]) for one in completions]

    is_empty.needs_answer = True
    apart = assistant("") | {"reasoning_content": "So 42."}
    texts = ["<think>\n42", [assistant("<think>\n42")], [apart], [apart | {"tool_calls": [{}]}], "<think>a</think>42"]
    assert totals([is_empty], [replace(completion(), text=text) for text in texts]) == [1, 1, 1, 0, 0]


def test_a_function_gets_the_messages_and_the_tags_that_its_code_expects():
    def has_tags(completions):
        return [one[0]["content"] == "<think>\nHm.\n</think>\n\n42" for one in completions]

    def has_none(completions):
        """It never looks for <think>."""
        return [one[-1]["content"] == "42" for one in completions]

    texts = ["<think>\nHm.\n</think>\n\n42", [assistant("42") | {"reasoning_content": "Hm."}], "42"]
    batch = [replace(completion(), text=text) for text in texts]
    assert totals([has_tags], batch) == [1, 1, 0]
    assert totals([has_none], batch) == [0, 1, 1]
    with pytest.raises(StepNotTaken, match="If it expects messages"):
        totals([lambda completions: [completions[0][0]["content"]]], batch)
