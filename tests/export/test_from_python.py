"""Exporting, and training a model object again, as in a notebook."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

from framework import UserError
from tests.support import oracle
from tests.support.runs import chats
from tests.support.short_runs import SHORT

OPTIONS = SHORT | {"train.max_iters": 1, "train.export": True}


@pytest.mark.slow
def test_an_export_replaces_no_trained_model_by_mistake(make):
    (trainer := make("sft", chats(2), OPTIONS, work_dir="run")).train()
    trainer.export("final")
    trained = Path("final/model.safetensors").read_bytes()
    for work_dir, target in [("run", "final"), ("run", "run/output"), ("run", "new"), ("other", "final")]:
        with pytest.raises(UserError, match="holds the untrained model"):
            make("sft", chats(2), OPTIONS, work_dir=work_dir).export(target)
    (other := make("sft", chats(4), OPTIONS)).train()
    with pytest.raises(UserError, match="the model of another run"):
        other.export("run/output")

    (resumed := make("sft", chats(2), OPTIONS, work_dir="run")).train()
    resumed.export("new")
    assert {Path(folder, "model.safetensors").read_bytes() for folder in ("final", "run/output", "new")} == {trained}


def test_a_model_that_has_been_saved_can_be_trained(make, saved):
    model = oracle.load(saved())
    model.save_pretrained("copy")
    assert make("sft", chats(2), OPTIONS, model=model).train()["step"] == 1


def test_a_model_that_is_all_frozen_is_refused(make, saved):
    with pytest.raises(UserError, match="is_trainable=True"):
        make("sft", chats(2), OPTIONS, model=oracle.load(saved()).requires_grad_(False)).train()


@pytest.mark.slow
def test_an_adapter_of_a_base_that_was_changed_in_memory_is_refused_on_its_files(make, saved, espalier):
    model = oracle.load(saved())
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight.mul_(3)
    model = get_peft_model(model, LoraConfig(target_modules=["v_proj"]))
    make("sft", chats(2), OPTIONS, model=model, work_dir="run").train()
    status, _, errors = espalier("export", "run/output/adapter", "merged")
    assert (status, "was trained on other weights" in errors) == (2, True)
    assert not Path("merged").exists()
