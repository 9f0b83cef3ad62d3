"""Evaluation by generation."""

import json
from pathlib import Path

import pytest
import torch
from transformers import GenerationConfig

from framework import METRICS
from framework.metrics import Metric
from tests.support import oracle, tiny
from tests.support.runs import assistant, chats, judged, logged, pairs, user

TEXT = {"evaluation": {"metrics": ["text-gen-metric", "ppl"], "generation": {"max_new_tokens": 10}}}


def greedy(model, messages, most):
    """One prompt, no cache, no `generate`."""
    tokenizer = tiny.tokenizer()
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    start = len(ids)
    while len(ids) < min(start + most, getattr(model.config, "n_positions", 10**6)):
        ids.append(int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        if ids[-1] in (2, 4):
            break
    return tokenizer.decode(ids[start:], skip_special_tokens=True).strip()


def predictions(trainer, name="val"):
    path = Path(trainer.work_dir, "predictions", f"{name}-step-{trainer.step:08d}.jsonl")
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]


@pytest.mark.slow_except("mixtral")
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral", "lfm2", "qwen3_5_text", "bloom", "rwkv"])
def test_a_batch_generates_what_each_prompt_would_alone(family, saved, make):
    rows, model = chats(5), oracle.load(saved(family))
    trainer = make("sft", None, TEXT, model=saved(family), eval_dataset=rows)
    assert trainer.evaluate().keys() == {"loss", "ppl", "rouge-1", "rouge-l", "bleu-1", "bleu-4"}
    lines = predictions(trainer)
    assert [line["prediction"] for line in lines] == [greedy(model, row["messages"][:-1], 10) for row in rows]
    assert [line["target"] for line in lines] == [row["messages"][-1]["content"] for row in rows]
    assert lines[1]["place"] == "dataset.val, row 2"


def test_generation_is_batched_and_cached(make):
    trainer, shapes = make("sft", None, TEXT, eval_dataset=chats(5)), []
    trainer.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))
    trainer.evaluate()
    assert [shape.numel() for shape in shapes[-9:]] == [5] * 9


def test_the_models_own_sampling_settings_are_neither_used_nor_lost(make):
    folder = tiny.save("model")
    GenerationConfig(do_sample=True, repetition_penalty=9.0, no_repeat_ngram_size=1).save_pretrained(folder)
    trainer = make("sft", chats(2), TEXT, model=folder, eval_dataset=chats(3), work_dir="run")
    trainer.train()
    expected = [greedy(oracle.load("run/output"), row["messages"][:-1], 10) for row in chats(3)]
    assert [line["prediction"] for line in predictions(trainer)] == expected
    assert GenerationConfig.from_pretrained("run/output").repetition_penalty == 9.0


def test_only_a_prompt_near_the_last_position_gets_a_shorter_answer(saved, make):
    folder = saved("gpt2", n_positions=40)
    rows = [{"messages": [user("Q" * length), assistant("A")]} for length in (2, 20, 5)]
    trainer = make("sft", None, TEXT, model=folder, eval_dataset=rows)
    trainer.evaluate()
    expected = [greedy(oracle.load(folder), row["messages"][:-1], 10) for row in rows]
    assert [line["prediction"] for line in predictions(trainer)] == expected


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"target_modules": ["q_proj", "v_proj", "down_proj", "lm_head"]}])
def test_a_learnt_answer_scores_one(lora, make):
    rows = [{"prompt": "你好", "completion": "很好"}, {"prompt": "Hi there", "completion": "the end"}]
    options = {"model.lora": lora, "train.optimizer.lr": 1e-2, "train.max_iters": 60, "evaluation.at_start": True}
    trainer = make("sft", rows, TEXT | options | {"evaluation.period.interval": 60}, eval_dataset=rows)
    trainer.train()
    assert logged(trainer, "rouge-l", "eval") == [0, 1]


def test_a_users_metric_gets_the_text_of_the_answers_worth_copying(make):
    @METRICS.register_module(module_name="targets")
    class Targets(Metric):
        needs_text = True

        def add(self, outputs, inputs):
            assert len(outputs["preds"]) == len(inputs["tgts"])
            self.seen = inputs["tgts"]

        def evaluate(self):
            return {"seen": self.seen}

    options = {"evaluation": {"metrics": "targets", "generation": {"max_new_tokens": 2}}}
    chosen = [row["chosen"][0]["content"] for row in pairs(3)]
    assert make("dpo", None, options, eval_dataset=pairs(3)).evaluate()["seen"] == chosen
    desirable = [row["completion"][0]["content"] for row in judged(3) if row["label"]]
    assert make("kto", None, options, eval_dataset=judged(3)).evaluate()["seen"] == desirable


def test_without_targets_or_a_text_metric_evaluation_runs_forward(make, capsys):
    documents = [{"text": "A text."}]
    for options, rows in ((TEXT, documents), ({}, chats(2))):
        trainer = make("sft", chats(2), options, eval_dataset=rows)
        trainer.train()
        assert trainer.metric_values.keys() == {"loss", "ppl"}
        assert not Path(trainer.work_dir, "predictions").exists()
        assert ("need a target to generate" in capsys.readouterr().err) == (rows is documents)
