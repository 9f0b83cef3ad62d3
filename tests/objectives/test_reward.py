"""Reward models against TRL's loss on plain transformers, and their exports."""

import json
from pathlib import Path

import datasets
import pytest
import torch
import trl
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from framework import pipeline
from framework.core import ConfigError
from framework.models import ClassifierSource
from tests.support import families, online, oracle, tiny
from tests.support.runs import ONE_STEP, assert_step_matches, assistant, logged, pairs, user, write_jsonl

ROWS = [row | {"margin": number / 4} for number, row in enumerate(pairs(5))]


def classifier(folder, family="llama", tokens=None):
    ClassifierSource(tiny.save("plain", family), new_head="random").load_model().save_pretrained(folder)
    (tokens or tiny.tokenizer()).save_pretrained(folder)
    return folder


def plain_scores(folder, dialogues):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        return model(**tokenizer.apply_chat_template(dialogues, padding=True, return_tensors="pt")).logits[:, 0]


@pytest.mark.slow_except("llama-*")
@pytest.mark.parametrize("max_tokens", [1, 4096])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_5_text", "bloom"])
def test_the_loss_and_the_gradient_are_trls(family, max_tokens, make):
    folder = classifier("start", family)
    arguments = trl.RewardConfig("trl", center_rewards_coefficient=0.3, use_cpu=True, bf16=False, report_to=[])
    peer = trl.RewardTrainer(folder, arguments, train_dataset=datasets.Dataset.from_list(ROWS))
    loss = peer.compute_loss(peer.model.eval(), peer.data_collator(list(peer.train_dataset)))
    options = {"model.name_or_path": folder, "train.loss.center_rewards_coefficient": 0.3}
    trainer = make("reward", ROWS, ONE_STEP | options | {"train.dataloader.max_tokens": max_tokens})
    assert_step_matches(trainer, (loss.item(), oracle.gradients(loss, peer.model)))
    assert logged(trainer, "accuracy") == pytest.approx(peer._metrics["eval"]["accuracy"])
    assert logged(trainer, "packing", "start") == ["padded" if family == "bloom" else "tree"]


ENDS_WITH_EOS = tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>")


@pytest.mark.slow_except("lora")
@pytest.mark.parametrize("case", ["full", "lora", "bf16", "no-pad", "left", "qwen3_5", "gemma3"])
def test_the_export_gives_the_trained_scores(case, make, espalier):
    tokens = tiny.tokenizer(ENDS_WITH_EOS, pad=None) if case == "no-pad" else None
    start = families.save("start", case) if case in families.FAMILIES else tiny.save("start", tokens=tokens)
    if case == "left":
        start = tiny.save("absolute", "gpt2")
        AutoTokenizer.from_pretrained(start, padding_side="left").save_pretrained(start)
    options = {"model.name_or_path": str(start), "train.optimizer.lr": 1e-2, "train.max_epochs": 6}
    options |= {"model.lora": {"r": 4}} if case in ("lora", "bf16", "qwen3_5") else {}
    options |= {"train.precision": "bf16" if case == "bf16" else "fp32", "train.checkpoint.period.interval": 6}
    (trainer := make("reward", ROWS, options, eval_dataset=ROWS)).train()
    assert logged(trainer, "loss", "eval")[-1] < 0.7 * logged(trainer, "loss", "baseline")[0]
    dialogues = [row["prompt"] + row[name] for row in ROWS for name in ("chosen", "rejected")]
    trained = trainer.engine.forward(list(trainer.data.train.examples)).values
    close = {"atol": 0.1 if case == "bf16" else 1e-4, "rtol": 0}
    torch.testing.assert_close(plain_scores(trainer.folder.output, dialogues), trained, **close)
    for folder in (trainer.folder.output, *trainer.folder.output.glob("adapter")):
        scores = [result["score"] for result in pipeline(model=folder)([{"messages": one} for one in dialogues])]
        torch.testing.assert_close(torch.tensor(scores), trained, **close)
    assert espalier("export", trainer.work_dir, "again")[0] == 0
    torch.testing.assert_close(plain_scores("again", dialogues), trained, **close)


@pytest.mark.slow
def test_the_export_serves_as_a_reward_and_scores_a_file(make, espalier):
    (trainer := make("reward", ROWS, {"model.lora": {}, "train.optimizer.lr": 1e-2})).train()
    judge = {"type": "reward-model", "name_or_path": str(trainer.folder.output)}
    (policy := make("grpo", online.prompts(2), {"train.rewards": judge, "train.rollout": online.ROLLOUT})).train()
    lines = online.rollouts(policy.work_dir)
    dialogues = [[user(line["question"]), assistant(line["completion"])] for line in lines]
    expected = plain_scores(trainer.folder.output, dialogues).tolist()
    assert [line["reward"] for line in lines] == pytest.approx(expected, abs=1e-5)
    rows = write_jsonl("rows.jsonl", [{"messages": dialogues[0]}])
    assert espalier("infer", trainer.work_dir, "--input", rows, "--output", "out.jsonl")[0] == 0
    assert json.loads(Path("out.jsonl").read_text())["score"] == pytest.approx(expected[0], abs=1e-5)
    status, out, err = espalier("report", trainer.work_dir)
    assert (status, "answering" in out + err) == (0, False)


def test_an_encoder_is_refused(make, encoder, no_weights):
    with pytest.raises(ConfigError, match="reward-trainer takes decoders"):
        make("reward", ROWS, {"model.name_or_path": encoder()})
