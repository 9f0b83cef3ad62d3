"""Evaluation, the pipelines and `espalier infer` take a reply apart alike. The replies are scripted."""

import json
from pathlib import Path

import pytest
import torch

from framework import pipeline
from framework.cli.infer.streamer import Streamer
from framework.generation.generator import Answer, Generator
from tests.data.test_replies import HARMONY, HERMES, TOOLS
from tests.support import tiny
from tests.support.rows import tokenizer_for
from tests.support.runs import assistant, user

REPLIES = {
    "qwen3_5_think": ("Maybe apples.\n</think>\n\nsix pears", "<think>\nMaybe apples.\n</think>\n\nsix pears"),
    "gemma4_v5": ("<|channel>thought\nMaybe apples.<channel|>six pears", "<think>\nMaybe apples.</think>six pears"),
    "gptoss": (
        HARMONY.replace("Hm.", "Maybe apples.") + "<|channel|>final<|message|>six pears",
        "<think>Maybe apples.</think>six pears",
    ),
}


@pytest.fixture
def scripted(monkeypatch):
    """Saves a model with a stock template, and makes it give these replies in turn."""

    def folder(name, *texts):
        tokenizer = tokenizer_for(name)
        answers = [Answer(tokenizer.encode(text), "stop") for text in texts]
        monkeypatch.setattr(Generator, "answers", lambda self, prompts, *rest: answers[: len(prompts)])
        return tiny.save(Path(name), tokens=tokenizer, vocab_size=len(tokenizer))

    return folder


@pytest.mark.parametrize("name", REPLIES)
def test_the_pipelines_and_the_terminal_keep_reasoning_and_answer_apart(name, scripted, capsys):
    written, shown = REPLIES[name]
    folder = scripted(name, written)
    message = pipeline("chat", folder)([user("Q")])["message"]
    assert (message["reasoning_content"], message["content"]) == ("Maybe apples.", "six pears")
    pipe = pipeline("text-generation", folder)
    assert pipe("Q")["text"] == shown
    capsys.readouterr()
    streamer = Streamer(pipe)
    for tokens in (pipe.preprocess("Q", {}), *([token] for token in pipe.tokenizer.encode(written))):
        streamer.put(torch.tensor(tokens))
    assert capsys.readouterr().out == shown
    streamer.end()
    assert capsys.readouterr().out == "\n"


def test_a_chat_says_why_a_call_cannot_be_read(scripted):
    broken = HERMES.replace("{}", "{")
    pipe = pipeline("chat", scripted("qwen3", HERMES, broken))
    good, bad = pipe([{"messages": [user("Q")], "tools": TOOLS}] * 2)
    assert good["message"]["tool_calls"] == [{"type": "function", "function": {"name": "now", "arguments": {}}}]
    assert "call_error" not in good
    assert bad["message"] == assistant(broken)
    assert "not valid JSON" in bad["call_error"]


@pytest.mark.slow
@pytest.mark.parametrize("name", REPLIES)
def test_evaluation_judges_the_answer_and_saves_the_reasoning(name, scripted, make, capsys):
    written, _ = REPLIES[name]
    cut = written.partition("apples")[0] + "six pears" + "." * 90
    folder = scripted(name, written, cut)
    rows = [{"messages": [user(question), assistant("six pears") | {"reasoning": "Count them."}]} for question in "AB"]
    options = {
        "evaluation": {"metrics": ["text-gen-metric"], "generation": {"max_new_tokens": 90}},
        "preprocessor.chat_template_kwargs": {} if name == "gptoss" else {"enable_thinking": True},
    }
    trainer = make("sft", None, options, model=folder, eval_dataset=rows)
    assert trainer.evaluate()["rouge-l"] == 0.5
    assert "Raise evaluation.generation.max_new_tokens" in capsys.readouterr().err
    (path,) = Path(trainer.work_dir, "predictions").glob("*.jsonl")
    whole, unfinished = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    assert whole.items() >= {"prediction": "six pears", "target": "six pears", "reasoning": "Maybe apples."}.items()
    assert (whole["finish_reason"], unfinished["finish_reason"], unfinished["prediction"]) == ("stop", "length", "")


@pytest.mark.slow
def test_predictions_hold_the_calls(scripted, make):
    call = {"type": "function", "function": {"name": "now", "arguments": {}}}
    rows = [{"messages": [user("Q"), assistant("") | {"tool_calls": [call]}], "tools": TOOLS[1:]}]
    options = {"evaluation.metrics": ["text-gen-metric"]}
    trainer = make("sft", None, options, model=scripted("qwen3", HERMES), eval_dataset=rows)
    assert trainer.evaluate()["rouge-l"] == 1
    (path,) = Path(trainer.work_dir, "predictions").glob("*.jsonl")
    assert json.loads(path.read_text(encoding="utf-8"))["tool_calls"] == [call]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "task"), [("sft", "chat"), ("reward", "reward")])
def test_an_export_remembers_its_runs_system_prompt(kind, task, make):
    row = {"prompt": "Q", "chosen": "A", "rejected": "B"} if kind == "reward" else {"prompt": "Q", "completion": "A"}
    trainer = make(kind, [row], {"preprocessor.system_prompt": "Be brief.", "train.max_epochs": 1})
    trainer.train()
    pipe = pipeline(task, f"{trainer.work_dir}/output")
    turns = [user("Q"), assistant("A")] if kind == "reward" else [user("Q")]
    for given, system in [([], "Be brief."), ([{"role": "system", "content": "Own."}], "Own.")]:
        prepared = pipe.preprocess(given + turns, {})
        ids = prepared.sequences[0].input_ids if kind == "reward" else prepared
        messages = [{"role": "system", "content": system}, *turns]
        expected = tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=kind == "sft")["input_ids"]
        assert ids.tolist() == expected
