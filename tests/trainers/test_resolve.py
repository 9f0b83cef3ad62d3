"""Mistakes in a config are named by their key before any weights load."""

import re

import pytest
import torch

from framework import UserError
from framework.core import ConfigError, DataError
from tests.support import tiny
from tests.support.runs import chats, pairs

pytestmark = pytest.mark.usefixtures("no_weights")

MISTAKES = [
    ({"trian": {}}, "trian: unknown key. Did you mean 'train'?"),
    ({"train.max_epoch": 2}, "train.max_epoch: unknown key. Did you mean 'max_epochs'?"),
    ({"train.max_tokens": 2}, "Did you mean 'train.dataloader.max_tokens'?"),
    ({"train.max_epochs": "2"}, 'train.max_epochs: should be a valid integer or a valid number, got "2"'),
    ({"train.max_epochs": True}, "train.max_epochs: should be a valid integer"),
    ({"train.max_iters": 0}, "train.max_iters: should be greater than or equal to 1"),
    ({"train.precision": "fp8"}, "train.precision: should be 'auto', 'fp32', 'bf16' or 'fp16'"),
    ({"train.dataloader": 8}, "train.dataloader: expected an object"),
    ({"train.loss.type": "sigmod"}, "train.loss.type: 'sigmod' is not in LOSSES. Did you mean 'sigmoid'?"),
    ({"train.loss.type": "cross-entropy"}, "train.loss.type: 'cross-entropy' is no PreferenceLoss"),
    ({"train.loss.betta": 0.1}, "train.loss.betta: unknown key. Did you mean 'beta'?"),
    ({"train.loss.beta": -1}, "train.loss.beta: should be greater than 0"),
    ({"train.optimizer.type": "adamw"}, "Did you mean 'AdamW'?"),
    ({"train.optimizer.weight_decy": 0.1}, "train.optimizer.weight_decy: unknown key. Did you mean 'weight_decay'?"),
    ({"train.optimizer.lr": -1.0}, "train.optimizer: AdamW refuses its arguments"),
    ({"train.optimizer.type": "SGD"}, "train.optimizer.lr: missing"),
    ({"train.optimizer": {"type": "LBFGS", "lr": 1}}, "train.optimizer.type: LBFGS runs the model again"),
    ({"train.optimizer.options.cumulative_iters": 4}, "it multiplies train.dataloader.batch_size_per_gpu"),
    ({"train.dataloader": {"global_batch_size": 8, "batch_size_per_gpu": 2}}, "makes 2 rows a step"),
    ({"train.lr_scheduler.type": "StepLR"}, "train.lr_scheduler.step_size: missing"),
    ({"train.lr_scheduler.options.warmup.warmup_ratio": 2}, "warmup.warmup_ratio: should be less than or equal to 1"),
    ({"train.hooks": [{"type": "Nothing"}]}, "train.hooks[0].type: 'Nothing' is not in HOOKS"),
    ({"evaluation.metrics": ["pppl"]}, "evaluation.metrics[0].type: 'pppl' is not in METRICS. Did you mean 'ppl'?"),
    ({"model.lora.rank": 8}, "model.lora.rank: unknown key"),
    ({"model.lora.target_modules": ["q_proj", "vproj"]}, "has no layer 'vproj'. Did you mean 'v_proj'?"),
    ({"model.lora.target_modules": "q_proj,vproj"}, "has no layer 'vproj'"),
    ({"model.name_or_path": "./nowhere"}, "model.name_or_path: there is no folder './nowhere'"),
    ({"model": None}, "model.name_or_path: missing"),
    ({"ref_model.name_or_path": "./nowhere"}, "ref_model.name_or_path: there is no folder"),
    ({"dataset.val": "nowhere.jsonl"}, "dataset.val: no file matches 'nowhere.jsonl'"),
    ({"dataset.columns": {"ask": "prompt"}}, 'Our name comes first: {"prompt": "ask"}'),
    ({"preprocessor.chat_template": "nowhere.jinja"}, "preprocessor.chat_template: there is no file"),
    ({"preprocessor.chat_template": "{% for %}"}, "preprocessor.chat_template: not valid Jinja at line 1"),
    ({"megatron.tensor_model_parallel_size": 2}, "start it with: torchrun --nproc-per-node 2"),
    ({"megatron.sequence_parallel": True}, "megatron.sequence_parallel: it needs a tensor_model_parallel_size"),
    ({"dataset.val": {"a": "nowhere.jsonl"}}, "dataset.val.a: no file matches"),
    ({"device": "npu"}, "device: torch finds no npu device"),
]


@pytest.mark.parametrize(("options", "message"), MISTAKES, ids=[message[:40] for _, message in MISTAKES])
def test_a_mistake_is_named(options, message, make):
    with pytest.raises(ConfigError, match=re.escape(message)):
        make("dpo", pairs(2), options)


def test_all_mistakes_are_reported_at_once(make):
    options = {"train.max_epoch": 1, "train.loss.beta": "x", "model.lora.r": 0, "dataset.val": "nowhere.jsonl"}
    with pytest.raises(ConfigError) as refusal:
        make("dpo", pairs(2), options)
    assert {problem.partition(":")[0] for problem in refusal.value.problems} == set(options)


def test_sft_takes_no_reference(make, saved):
    with pytest.raises(ConfigError, match="ref_model: the loss 'cross-entropy' uses no reference"):
        make("sft", chats(2), {"ref_model.name_or_path": saved()})


def test_a_world_size_without_torchrun_is_named(make, monkeypatch):
    if torch.distributed.is_initialized():  # An earlier test has run a sharding strategy in this process.
        torch.distributed.destroy_process_group()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="Start with torchrun"):
        make("sft", chats(2))


def test_a_run_may_not_overwrite_the_model_it_starts_from(make):
    with pytest.raises(ConfigError, match="export would overwrite its model"):
        make("sft", chats(2), model=tiny.save("run/output"), work_dir="run").train()


def test_rows_must_fit_the_models_positions_and_embeddings(make, saved):
    short = saved("gpt2", n_positions=16)
    with pytest.raises(ConfigError, match="model has only 16 positions"):
        make("sft", chats(2), {"preprocessor.max_length": 500}, model=short)
    with pytest.raises(DataError, match=r"row 1: the token .* but model has only 200 embeddings"):
        make("sft", chats(2), model=saved(vocab_size=200))


def test_modelscopes_way_to_give_the_batch_size(make):
    options = {"train.dataloader.batch_size_per_gpu": 2, "train.optimizer.options.cumulative_iters": 3}
    trainer = make("sft", chats(13), options)
    assert [len(batch) for batch in trainer.global_batches.batches()] == [6, 6, 1]


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        ({}, 3),
        ({"max_epochs": 2}, 6),
        ({"max_iters": 7}, 7),
        ({"max_epochs": 2, "max_iters": 7}, 6),
        ({"max_epochs": 2, "train_iters_per_epoch": 2}, 4),
    ],
)
def test_the_length_of_a_run(length, steps, make):
    assert make("sft", chats(20), {"train": length}).max_iters == steps
