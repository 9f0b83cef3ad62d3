"""Signals, full disks, and files that must run no code."""

import errno
import os
import pickle
import signal
from pathlib import Path

import pytest
import torch

from framework import Config, UserError
from framework.core import TrainingError
from framework.core.errors import Interrupted
from framework.hooks import HOOKS, Hook
from tests.support.runs import chats, logged, pairs, read_log, weights, write_jsonl


class Signal(Hook):
    def __init__(self, step=1, number=signal.SIGTERM.value, times=1):
        self.step, self.number, self.times, self.epochs = step, number, times, []

    def before_train_iter(self, trainer):
        for _ in range(self.times * (trainer.step + 1 == self.step)):
            os.kill(os.getpid(), self.number)

    def before_train_epoch(self, trainer):
        self.epochs.append(trainer.epoch)

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


@pytest.mark.slow_except("1-15")
@pytest.mark.parametrize(
    ("step", "number"), [(1, signal.SIGTERM), (2, signal.SIGINT), (3, signal.SIGINT), (4, signal.SIGTERM)]
)
def test_a_signal_saves_the_step_under_way(step, number, make):
    def build(work_dir, hook):
        trainer = make(
            "sft", chats(16), {"train.max_epochs": 2, "train.checkpoint.period.interval": 2}, work_dir=work_dir
        )
        trainer.register_hook(hook)
        return trainer

    handler = signal.getsignal(number)
    (whole := build("whole", Signal(0))).train()
    with pytest.raises(Interrupted):
        build("run", Signal(step, number)).train()
    assert signal.getsignal(number) is handler
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [f"step-{step:08d}"]
    (resumed := build("run", hook := Signal(0))).train()
    assert (logged(resumed, "loss"), hook.epochs) == (logged(whole, "loss"), [0, 1])
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)


@pytest.mark.slow
def test_the_command_exits_with_the_signals_status_and_a_second_ctrl_c_does_not_wait(command):
    HOOKS.register_module(module_cls=Signal)
    rows = write_jsonl("rows.jsonl", pairs(16))
    status, _, _ = command("train", rows, 'train.hooks=[{"type": "Signal", "number": 2, "times": 2}]')
    assert (status, Path("run/checkpoints").exists()) == (130, False)
    status, _, err = command("train", rows, 'train.hooks=["Signal"]')
    assert (status, "The same command continues" in err) == (143, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["log.jsonl", ".config.json.partial"])
def test_a_full_disk_is_named_wherever_it_shows(name, make, monkeypatch):
    opened = Path.open

    def full(path, mode="r", *given, **options):
        if path.name == name and mode != "r":
            raise OSError(errno.ENOSPC, "No space left on device")
        return opened(path, mode, *given, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        with pytest.raises(TrainingError, match=r"cannot write run.*No space left"):
            make("sft", chats(4), work_dir="run").train()
    make("sft", chats(4), work_dir="run").train()
    assert len(read_log("run")) == 1


def test_weights_that_an_update_has_overflowed_are_not_saved(make):
    options = {"train.optimizer": {"type": "SGD", "lr": 3e38, "momentum": 0.9, "weight_decay": 100.0}}
    with pytest.raises(TrainingError, match="not finite, so it is not saved"):
        make("sft", chats(4), options, work_dir="run").train()
    assert not Path("run/checkpoints").exists()


@pytest.mark.slow
def test_resuming_unpickles_nothing(make, monkeypatch):
    rows = write_jsonl("rows.jsonl", pairs(4))
    make("dpo", rows, work_dir="run").train()
    for module, name in ((pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.setattr(module, name, lambda *given, **options: pytest.fail("something was unpickled"))
    make("dpo", rows, {"train.max_epochs": 2}, work_dir="run").train()
    assert [line["first_step"] for line in read_log("run", "start")] == [1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: !!python/object/apply:os.mkdir [made]", "not valid YAML"),
        ("a: &a [*a]", "nested over 64 levels"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)),
            "over 20,000 keys and values",
        ),
        ('{"a": ' + "[" * 100_000, "nested over 64 levels"),
        ("a: 2026-13-45", "Put it in quotes"),
        (" " * 2**20 + "{}", "Is it data"),
    ],
    ids=["code", "cycle", "aliases", "depth", "date", "size"],
)
def test_a_config_runs_no_code_and_has_limits(text, message):
    Path("job").write_text(text)
    with pytest.raises(UserError, match=message):
        Config.from_file("job")
    assert not Path("made").exists()
