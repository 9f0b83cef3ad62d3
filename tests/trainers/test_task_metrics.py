"""What evaluation gives to metrics: answers, calls, rewards, columns and groups."""

import json
from pathlib import Path

import pytest
import torch

from framework import METRICS, pipeline
from framework.core import ConfigError, DataError
from framework.metrics import Metric
from tests.support import oracle, tiny
from tests.support.runs import assistant, chats, logged, pairs, user

BRIEF = {"evaluation.generation.max_new_tokens": 6}
TOPICS = [{"prompt": f"{index} the", "completion": "an " * (1 + index), "topic": "ab"[index % 2]} for index in range(5)]


def test_token_accuracy_is_the_share_of_labels_with_the_largest_logit(make, saved):
    answer = pipeline("chat", saved(), max_new_tokens=5)([user("the")])["message"]["content"]
    rows = [{"messages": [user("the"), assistant(answer)]}, *chats(2)]
    model = oracle.load(saved())
    tokenizer = tiny.tokenizer()
    hits = []
    for row in rows:
        start = len(tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(tokenizer.apply_chat_template(row["messages"])["input_ids"])
        hits += (model(ids[None]).logits[0, start - 1 : -1].argmax(1) == ids[start:]).tolist()
    assert any(hits)
    results = make("sft", None, {"evaluation.metrics": ["token-accuracy"]}, eval_dataset=rows).evaluate()
    assert results["token_accuracy"] == pytest.approx(sum(hits) / len(hits))


@pytest.mark.parametrize("per_token", [True, False])
def test_preference_accuracy_needs_no_reference(per_token, make, saved):
    rows = pairs(7)
    model = oracle.load(saved())
    reduce = torch.mean if per_token else torch.sum
    scores = [
        [reduce(oracle.last_turn_logps(model, tiny.tokenizer(), row["prompt"] + row[side])) for row in rows]
        for side in ("chosen", "rejected")
    ]
    options = {"train.loss": "simpo", "evaluation.metrics": [{"type": "preference-accuracy", "per_token": per_token}]}
    found = make("dpo", None, options, eval_dataset=rows).evaluate()["preference_accuracy"]
    assert found == pytest.approx(sum(map(torch.gt, *scores)).item() / 7)


@pytest.mark.slow
def test_a_groups_results_are_those_of_its_rows_alone(make):
    options = BRIEF | {"evaluation.metrics": ["ppl", "text-gen-metric", "token-accuracy"]}
    batches = {"evaluation.group_by": "topic", "evaluation.dataloader.global_batch_size": 2}
    grouped = make("sft", None, options | batches, eval_dataset=TOPICS).evaluate()
    sets = {f"topic/{name}": [row for row in TOPICS if row["topic"] == name] for name in "ab"} | {"": TOPICS}
    expected = {
        f"{name}/{key}".lstrip("/"): value
        for name, rows in sets.items()
        for key, value in make("sft", None, options, eval_dataset=rows).evaluate().items()
    }
    assert grouped == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ConfigError, match=r"no validation row has a field 'topics'\. Did you mean 'topic'"):
        make("sft", TOPICS, {"evaluation.group_by": "topics"}, eval_dataset=TOPICS).train()


@pytest.mark.slow
def test_a_reward_and_a_metric_see_the_rows_columns_and_prompt(make, saved):
    seen = []

    @METRICS.register_module(module_name="watching")
    class Watching(Metric):
        def add(self, outputs, inputs):
            seen.extend((row.columns["topic"], row.prompt) for row in inputs.examples)

        def evaluate(self):
            return {}

    def length_in_a(completions, topic, **others):
        return [len(one[0]["content"]) if name == "a" else None for one, name in zip(completions, topic, strict=True)]

    rows = [row | {"prompt": [user(row["prompt"])], "completion": [assistant("an")]} for row in TOPICS]
    results = make("sft", None, BRIEF | {"evaluation.metrics": ["watching", length_in_a]}, eval_dataset=rows).evaluate()
    assert seen == [(row["topic"], row["prompt"]) for row in rows]
    replies = pipeline("chat", saved(), max_new_tokens=6)([row["prompt"] for row in rows[::2]])
    assert results["rewards/length_in_a"] == pytest.approx(sum(len(one["message"]["content"]) for one in replies) / 3)


def test_exact_match_with_a_pattern_is_the_reward(make, no_weights):
    metrics = ["exact-match", {"type": "exact-match", "pattern": "(an)"}]
    trainer = make("sft", TOPICS, {"evaluation.metrics": metrics}, eval_dataset=TOPICS)
    built = trainer.evaluator.metrics(trainer.data.val[""])
    assert [type(metric).__name__ for metric in built] == ["ExactMatch", "RewardOfAnswers"]


def test_a_reward_without_a_solution_to_judge_by_is_refused(make, no_weights):
    trainer = make("sft", TOPICS, {"evaluation.metrics": [lambda completions, level: level]}, eval_dataset=TOPICS)
    with pytest.raises(DataError, match="it has no field 'level'"):
        trainer.train()


@pytest.mark.slow
def test_a_model_that_has_learnt_its_calls_gets_every_turn_right(make):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    call = assistant("") | {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
    rows = [{"messages": [user("go"), call, {"role": "tool", "content": "7"}, assistant("seven")], "tools": [tool]}]
    options = {"evaluation": {"metrics": ["tool-calls", "exact-match"], "generation": {"max_new_tokens": 70}}}
    with pytest.raises(ConfigError, match="chat_template=chatml"):
        make("sft", chats(2), options, eval_dataset=chats(2)).train()

    options |= {"preprocessor.chat_template": "chatml", "train.optimizer.lr": 1e-2, "train.max_epochs": 80}
    options |= {"evaluation.period.interval": 80, "train.checkpoint": False, "train.export": False}
    (trainer := make("sft", rows, options, eval_dataset=rows)).train()
    names = "exact_match", "tool_calls/right_arguments", "tool_calls/no_call"
    assert [logged(trainer, name, "baseline") + logged(trainer, name, "eval") for name in names] == [
        [0, 1],
        [0, 1],
        [1, 1],
    ]
    turns = json.loads(Path(trainer.work_dir, "predictions/val-step-00000080.jsonl").read_text())["turns"]
    assert [len(turn["reply"].get("tool_calls", [])) for turn in turns] == [1, 0]
