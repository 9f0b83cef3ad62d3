"""A run that is refused removes nothing, and one that overwrites works with any trainer."""

import shutil
from pathlib import Path

import pytest

from framework import TRAINERS, UserError
from framework.core import TrainingError
from framework.hooks import Hook
from framework.run.work_folder import WorkFolder
from framework.trainers import SftTrainer
from tests.support.runs import chats, read_log, write_jsonl


def test_a_trainer_that_has_trained_does_not_remove_its_run(make):
    trainer = make("sft", chats(2))
    trainer.train()
    with pytest.raises(TrainingError, match="cannot start anew"):
        trainer.train(overwrite=True)
    assert trainer.folder.checkpoints.latest().state["step"] == 1
    assert trainer.folder.output.is_dir()


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_the_text_false_does_not_remove_a_run(make):
    first = make("sft", chats(2))
    first.train()
    before = files_in(first.folder.path)
    with pytest.raises(UserError, match="overwrite: 'false' is text"):
        make("sft", chats(2)).train(overwrite="false")
    assert files_in(first.folder.path) == before


@pytest.fixture
def finished(make):
    """The files of a finished run in the folder `old`."""
    make("sft", chats(2), work_dir="old", eval_dataset=chats(2, seed=1)).train()
    return files_in("old")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train.checkpoint.best.metric_key": "los"}, "evaluation gives no 'los'"),
        ({"train.optimizer.options.groups": [{"pattern": "nope", "lr": 0.1}]}, "nope"),
    ],
)
def test_a_run_that_is_refused_after_its_weights_load_leaves_the_old_one(options, message, finished, make):
    with pytest.raises(UserError, match=message):
        make("sft", chats(3), options, work_dir="old", eval_dataset=chats(2, seed=1)).train(overwrite=True)
    assert files_in("old") == finished


@pytest.mark.slow
def test_a_run_whose_first_step_fails_leaves_the_old_one(finished, make):
    class SpoilWeights(Hook):
        def before_train_iter(self, trainer):
            for parameter in trainer.model.parameters():
                parameter.data.fill_(float("nan"))

    with pytest.raises(TrainingError, match="nan"):
        make("sft", chats(3), work_dir="old", callbacks=SpoilWeights(), overwrite=True).train()
    assert files_in("old") == finished


@pytest.mark.slow
def test_the_base_of_the_new_runs_adapter_is_not_removed(finished, make):
    make("sft", chats(2), {"model": {"name_or_path": "old/output", "lora": {}}}, work_dir="second").train()
    with pytest.raises(UserError):
        make("sft", chats(2), {"model.name_or_path": "second/output/adapter"}, work_dir="old").train(overwrite=True)
    assert files_in("old") == finished


@pytest.mark.slow
def test_a_kill_before_the_first_step_leaves_the_old_run_to_the_next_start(finished, make):
    class CopyAsIfKilled(Hook):
        def before_run(self, trainer):
            shutil.copytree("old", "killed")

    make("sft", chats(3), work_dir="old", callbacks=CopyAsIfKilled(), overwrite=True).train()
    assert not list(Path("old").glob(".overwritten*"))
    assert files_in("old")["log.jsonl"] != finished["log.jsonl"]
    with WorkFolder("killed").claim():
        assert files_in("killed") == finished


def test_a_folder_of_something_else_is_named(make):
    Path("taken/output").mkdir(parents=True)
    Path("taken/config.json").write_text('{"theme": "dark"}')
    with pytest.raises(UserError, match=r"has a 'config\.json' that no run wrote"):
        make("sft", chats(8), {"dataset.val_ratio": 0.25}, work_dir="taken").train()


@pytest.mark.slow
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
