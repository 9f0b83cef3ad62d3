"""A run that stops and is started again ends as an unbroken one does."""

import errno
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from framework.checkpoint.tensors import save_tensors
from framework.core import TrainingError, UserError
from framework.hooks import Hook
from tests.support import oracle
from tests.support.runs import ROWS, KillBefore, Killed, chats, logged, pairs, read_log, weights, without_timings

# Seven rows make three steps an epoch.
RUN = {
    "train.max_epochs": 3,
    "train.dataloader.global_batch_size": 3,
    "train.optimizer.lr": 1e-3,
    "train.lr_scheduler": {"type": "cosine", "options": {"warmup": {"warmup_iters": 5}}},
    "train.checkpoint.period": {"by_epoch": False, "interval": 2},
}


def kill(trainer, before_step):
    trainer.register_hook(KillBefore(before_step))
    with pytest.raises(Killed):
        trainer.train()


def history(trainer):
    lines = read_log(trainer.work_dir) + read_log(trainer.work_dir, "eval")
    return list(map(without_timings, lines))


def assert_same_run(resumed, unbroken):
    assert history(resumed) == history(unbroken)
    ours, theirs = (load_file(Path(run.work_dir, "output/model.safetensors")) for run in (resumed, unbroken))
    assert all(ours[name].equal(theirs[name]) for name in theirs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("sft", {}),
        ("sft", {"model.lora": {"dropout": 0.2}, "train.activation_checkpointing": True}),
        ("dpo", {"train.loss.type": "aot", "train.dataloader.max_tokens": 1}),
        ("dpo", {"model.lora": {}, "train.precision": "fp16", "train.loss.beta": 5.0}),
    ],
)
def test_stopping_in_the_middle_of_epoch_two(kind, extra, saved, make):
    rows = ROWS[kind](8)
    options = RUN | extra | {"model.name_or_path": saved(attention_dropout=0.1), "dataset.val_ratio": 0.1}
    unbroken = make(kind, rows, options)
    unbroken.train()

    kill(make(kind, rows, options, work_dir="broken"), before_step=6)
    resumed = make(kind, rows, options, work_dir="broken")
    resumed.train()
    assert logged(resumed, "first_step", "start") == [1, 5]
    assert_same_run(resumed, unbroken)


@pytest.mark.slow
def test_rows_missing_from_the_cache_are_scored_with_the_initial_weights(make):
    unbroken = make("dpo", pairs(7), RUN)
    unbroken.train()
    kill(make("dpo", pairs(7), RUN, work_dir="broken"), before_step=6)
    shutil.rmtree("cache")
    shutil.rmtree("broken/reference")
    resumed = make("dpo", pairs(7), RUN | {"train.dataloader.max_tokens": 1}, work_dir="broken")
    resumed.train()
    assert logged(resumed, "cached", "reference") == [True, False]
    assert logged(resumed, "loss") == pytest.approx(logged(unbroken, "loss"), rel=1e-4)


@pytest.mark.slow
def test_a_full_disk_costs_no_earlier_checkpoint(make, monkeypatch):
    options = RUN | {"train.checkpoint.period.max_checkpoint_num": 1}
    unbroken = make("sft", chats(7), options)
    unbroken.train()

    trainer = make("sft", chats(7), options, work_dir="broken")

    def fill_the_disk(folder, state):
        save_tensors(folder, state)
        if trainer.step == 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("framework.run.checkpointer.save_tensors", fill_the_disk)
    with pytest.raises(TrainingError, match=r"step-00000004.*No space left"):
        trainer.train()
    monkeypatch.setattr("framework.run.checkpointer.save_tensors", save_tensors)
    assert [path.name for path in Path("broken/checkpoints").iterdir()] == ["step-00000002"]
    resumed = make("sft", chats(7), options, work_dir="broken")
    resumed.train()
    assert_same_run(resumed, unbroken)


@pytest.mark.slow
def test_a_finished_run_is_not_repeated_but_can_be_extended(make):
    options = RUN | {"train.lr_scheduler": {"type": "constant"}}
    unbroken = make("dpo", pairs(7), options)
    unbroken.train()
    for epochs in (1, 1, 3):
        trainer = make("dpo", pairs(7), options | {"train.max_epochs": epochs}, work_dir="grown")
        trainer.train()
        assert logged(trainer, "step") == list(range(1, 3 * epochs + 1))
    assert_same_run(trainer, unbroken)
    with pytest.raises(UserError, match="end the run at step 3, but 'grown' is at step 9"):
        make("dpo", pairs(7), options | {"train.max_epochs": 1}, work_dir="grown").train()


def test_another_recipe_is_refused_by_its_keys_and_nothing_is_lost(make, saved):
    make("dpo", pairs(4), work_dir="run").train()
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    with pytest.raises(UserError, match="another recipe") as refusal:
        make("dpo", pairs(4, seed=1), {"train.loss.beta": 0.2, "train.seed": 1}, work_dir="run").train()
    for line in ("train.loss.beta: was 0.1, now 0.2", "train.seed: was 42, now 1", "dataset.train: its content"):
        assert line in str(refusal.value)
    with pytest.raises(UserError, match=r"model\.name_or_path: its content differs"):
        make("dpo", pairs(4), {"model.name_or_path": saved(seed=1)}, work_dir="run").train()
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.slow
def test_budget_logging_and_the_models_place_may_change(make, saved):
    options = RUN | {"train.optimizer": {"type": "SGD", "lr": 0.05}}
    unbroken = make("sft", chats(7), options)
    unbroken.train()
    kill(make("sft", chats(7), options, work_dir="broken"), before_step=4)
    changes = {
        "model.name_or_path": shutil.copytree(saved(), "moved"),
        "train.dataloader.max_tokens": 1,
        "train.activation_checkpointing": True,
        "train.logging.interval": 4,
        "train.checkpoint.period.interval": 5,
    }
    resumed = make("sft", chats(7), options | changes, work_dir="broken")
    resumed.train()
    assert logged(resumed, "step") == [1, 2, 4, 8, 9]
    oracle.assert_tensors_match(weights(resumed.model), weights(unbroken.model), tolerance=1e-5)


def test_a_hook_keeps_its_state(make):
    class Recorder(Hook):
        def __init__(self):
            self.steps = []

        def after_train_iter(self, trainer):
            self.steps.append(trainer.step)

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state_dict):
            self.steps = state_dict["steps"]

    first, second = (make("sft", chats(7), RUN, work_dir="run") for _ in range(2))
    first.register_hook(Recorder())
    kill(first, before_step=6)
    second.register_hook(recorder := Recorder())
    second.train()
    assert recorder.steps == list(range(1, 10))


def test_two_runs_cannot_share_a_folder(make):
    with make("sft", chats(2), work_dir="run").folder.claim(), pytest.raises(UserError, match="another run is using"):
        make("sft", chats(2), work_dir="run").train()


def test_a_config_that_no_run_wrote_is_not_overwritten(make):
    Path("config.json").write_text("mine")
    with pytest.raises(UserError, match=r"has a 'config\.json' that no run wrote"):
        make("sft", chats(2), work_dir=".").train()
    assert Path("config.json").read_text() == "mine"
