"""Functions and classes in place of their names."""

import json
import pickle
from functools import partial
from pathlib import Path

import pytest

from framework import REWARDS, TOOLS, Config, build_trainer
from framework.config import Checker
from framework.config.given_code import with_names
from framework.core import ConfigError, Registry, UserError
from framework.sampling.given_replies import ScriptedPolicy
from tests.support import online, tiny
from tests.support.rows import tokenizer_for
from tests.support.runs import logged

SHORT = {"train.rollout": online.ROLLOUT, "train.dataloader.global_batch_size": 2, "train.export": False}


def count_of(completion_ids, below=100, unit="token"):
    return [float(sum(token < below for token in ids)) for ids in completion_ids]


def look_up(table: dict, key: str, times: int = 1) -> str:
    """Looks up a key.

    Args:
        table: The table.
        key: The key.
        times: How often.
    """
    return table[key] * times


class Shelf:
    def __init__(self, size: int = 1, items=None):
        self.size = size

    def reset(self, **row):
        return None

    def __call__(self, item: str) -> int:
        """Counts an item.

        Args:
            item: Its name.
        """
        return self.size

    def _score(self, completions):
        return [float(self.size)] * len(completions)


def named(**train):
    checker = Checker()
    result = with_names(checker, {"train": train}, {"REWARDS": REWARDS, "TOOLS": TOOLS})["train"]
    checker.finish()
    return result


def test_every_kind_of_callable_gets_a_name_of_its_own_and_no_registry_changes():
    def regex(completions):
        return []

    before = dict(REWARDS.modules["default"])
    given = [count_of, lambda completions: [], lambda completions: [], partial(count_of, below=5), Shelf()._score]
    sections = named(rewards=[*given, Shelf(), regex, {"type": REWARDS.get("exact-match"), "weight": 2}])["rewards"]
    names = ["count_of", "lambda", "lambda-2", "count_of-2", "_score", "Shelf", "own-regex", "exact-match"]
    assert [section["name"] for section in sections] == names
    assert [REWARDS.get(section["type"]) for section in sections[:3]] == given[:3]
    assert sections[3] == {"type": "count_of", "name": "count_of-2", "below": 5}
    assert REWARDS.modules["default"] == before
    assert type(pickle.loads(pickle.dumps(sections[1]["type"]))) is str


def test_an_environment_may_be_a_class_wherever_its_name_may_stand():
    registry = Registry("ENVIRONMENTS")
    given = {"a": Shelf, "b": {"type": Shelf, "size": 2}, "c": partial(Shelf, size=3), "d": "named"}
    mapping = named(rollout={"environment": given})["rollout"]["environment"]
    sized = [{"type": "Shelf", "size": size} for size in (2, 3)]
    assert list(mapping.values()) == [{"type": "Shelf"}, *sized, "named"]
    assert [registry.require(mapping[name]["type"]) for name in "abc"] == [Shelf] * 3
    assert registry.require(named(rollout={"environment": Shelf})["rollout"]["environment"]["type"]) is Shelf


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        ({"tools": [lambda key: key]}, r"tools\[0\]: a lambda"),
        ({"tools": [Shelf]}, "give it as train.rollout.environment"),
        ({"tools": [partial(look_up, {}), partial(look_up, {"a": "b"})]}, "another tool is called 'look_up'"),
        ({"environment": {"a": Shelf()}}, "environment.a: it is an instance"),
    ],
)
def test_what_cannot_work_is_refused_by_its_key(rollout, message):
    with pytest.raises(ConfigError, match=message):
        named(rollout=rollout)


def test_given_tools_and_environments_are_called_and_a_bound_argument_stays_hidden(make):
    tokens = tokenizer_for("qwen3")
    rollout = {
        "tools": [partial(look_up, table={"a": "x"}), Shelf(7)],
        "environment": {"class": Shelf, "partial": partial(Shelf, size=2, items=object()), "factory": lambda: Shelf(3)},
    }

    def size(environments):
        return [float(one.size) for one in environments]

    model = tiny.save("model", tokens=tokens, vocab_size=len(tokens))
    rows = [{"prompt": "Go", "environment": name} for name in rollout["environment"]]
    trainer = make("grpo", rows, {"model.name_or_path": model, "train.rollout": rollout, "train.rewards": size})
    calls = (
        ("look_up", {"key": "a", "times": 2}),
        ("look_up", {"key": "a", "table": {"a": "y"}}),
        ("Shelf", {"item": ""}),
    )
    texts = [f"<tool_call>{json.dumps({'name': name, 'arguments': given})}</tool_call>" for name, given in calls]
    turns = [tokens.encode(f"{text}<|im_end|>") for text in [*texts, "Done."]]
    policy = ScriptedPolicy({row: [turns] for row in (1, 2, 3)}, trainer.data.encoder.stop_tokens)
    result = trainer.objective.rollout_source.rollouts(list(trainer.data.train.examples), 1, (0,), policy, None)
    assert result.scores.total.tolist() == [1, 2, 3]
    episode = result.episodes[0]
    found, refused, counted = (message["content"] for message in episode.messages if message["role"] == "tool")
    assert (found, refused.startswith("Error"), counted) == ("xx", True, "7")
    shown = [list(tool["function"]["parameters"]["properties"]) for tool in episode.tools]
    assert shown == [["key", "times"], ["item"]]


@pytest.mark.slow
def test_a_run_stores_names_and_resumes_only_with_the_same_functions(make):
    def trainer(reward, steps):
        options = {**SHORT, "train.rewards": [reward, lambda completions: [0.5] * len(completions)]}
        return make("grpo", online.prompts(8), {**options, "train.max_iters": steps}, work_dir="run")

    first = trainer(partial(count_of, unit="a"), 1)
    first.train()
    expected = count_of([line["completion_ids"] for line in online.rollouts("run")])
    assert logged(first, "rewards/count_of") == [pytest.approx(sum(expected) / 8)]
    assert logged(first, "rewards/lambda") == [0.5]
    stored = json.loads(Path("run/config.json").read_text())["train"]["rewards"]
    assert [section["type"] for section in stored] == ["count_of", "lambda"]
    assert "type: lambda" in Config(first.cfg.to_dict()).dump("copy.yaml")
    with pytest.raises(UserError, match=r"train\.rewards: was"):
        trainer(partial(count_of, unit="b"), 2).train()

    cell = {"__name__": "__main__"}
    exec("def count_of(completion_ids, unit=''): return [1.0] * len(completion_ids)", cell)
    with pytest.raises(UserError, match="count_of has been edited"):
        trainer(partial(cell["count_of"], unit="a"), 2).train()
    # The first trainer's config still stands for its own functions.
    options = {"train.max_iters": 2}
    again = build_trainer(None, {"cfg_file": first.cfg, "cfg_options": options, "train_dataset": online.prompts(8)})
    again.train()
    assert logged(again, "step") == [1, 2]
