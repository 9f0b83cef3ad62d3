"""A run that is refused removes nothing, and one that overwrites works with any trainer."""

from pathlib import Path

import pytest

from framework import TRAINERS, UserError
from framework.core import TrainingError
from framework.trainers import SftTrainer
from tests.support import tiny
from tests.support.runs import chats, pairs, read_log, write_jsonl


def test_a_trainer_that_has_trained_does_not_remove_its_run(make):
    trainer = make("sft", chats(2))
    trainer.train()
    with pytest.raises(TrainingError, match="cannot start anew"):
        trainer.train(overwrite=True)
    assert trainer.folder.checkpoints.latest().state["step"] == 1
    assert trainer.folder.output.is_dir()


def test_a_reference_with_another_tokenizer_is_refused_as_the_trainer_is_built(make):
    other = tiny.save("other", tokens=tiny.tokenizer(merges=[("n", "o")]))
    with pytest.raises(UserError, match=r"ref_model\.name_or_path: its tokenizer differs"):
        make("dpo", pairs(2), {"ref_model": other})


def test_a_folder_of_something_else_is_named(make):
    Path("taken/output").mkdir(parents=True)
    Path("taken/config.json").write_text('{"theme": "dark"}')
    with pytest.raises(UserError, match=r"has a 'config\.json' that no run wrote"):
        make("sft", chats(8), {"dataset.val_ratio": 0.25}, work_dir="taken").train()


def test_the_command_overwrites_for_a_trainer_with_a_constructor_of_its_own(command):
    @TRAINERS.register_module(module_name="fixed-trainer")
    class Fixed(SftTrainer):
        def __init__(self, cfg_file):
            super().__init__(cfg_file=cfg_file)

    data = write_jsonl("rows.jsonl", chats(2))
    for seed in (1, 2):
        status, _, errors = command("train", data, f"train.seed={seed}", "--overwrite", kind="fixed")
        assert status == 0, errors
    assert [line["first_step"] for line in read_log("run", "start")] == [1]
