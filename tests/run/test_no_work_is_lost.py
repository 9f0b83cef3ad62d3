"""A run saves by time, before its last evaluation, and on every end that leaves its state whole."""

import os
import signal
import sys
from pathlib import Path

import pytest

from framework import REWARDS, TRAINERS
from framework.core import Interrupted, TrainingError
from framework.run import safeguard
from framework.trainers import SftTrainer
from tests.parallel.jobs import launch_jobs
from tests.support import online
from tests.support.runs import Killed, chats, logged, read_log, without_timings
from tests.support.short_runs import SHORT, At, Calls, fail, last_weights, saved_steps

pytestmark = pytest.mark.slow
BEST = {"train.checkpoint.best.metric_key": "loss"}
_unbroken = {}


def kill(trainer):
    raise Killed


def outcome(trainer):
    lines = [without_timings(line) for mode in ("train", "eval", "best") for line in read_log(trainer.work_dir, mode)]
    return last_weights(trainer.work_dir), lines, trainer.hooks[0].calls


@pytest.fixture
def build(make):
    def trainer(*hooks, options=None, work_dir="run"):
        arguments = {"eval_dataset": chats(2, seed=1), "callbacks": [Calls(), *hooks], "work_dir": work_dir}
        return make("sft", chats(4), SHORT | {"train.max_epochs": 2} | (options or {}), **arguments)

    return trainer


@pytest.fixture
def unbroken(build):
    if not _unbroken:
        (trainer := build(work_dir="unbroken")).train()
        _unbroken["outcome"] = outcome(trainer)
    return _unbroken["outcome"]


@pytest.mark.parametrize(
    ("stage", "step", "act", "error"),
    [
        ("after_train_iter", 1, fail, ZeroDivisionError),
        ("before_train_iter", 3, lambda trainer: sys.exit(3), SystemExit),
        ("after_val_iter", 2, fail, ZeroDivisionError),
        ("after_train_epoch", 2, fail, ZeroDivisionError),
        ("before_val", 4, kill, Killed),
        ("before_train_iter", 0, lambda trainer: os.kill(os.getpid(), signal.SIGUSR1), Interrupted),
    ],
)
def test_no_step_or_call_is_lost_or_repeated(stage, step, act, error, build, unbroken):
    with pytest.raises(error):
        build(At(stage, step, act)).train()
    assert saved_steps("run")[-1] == max(step, 1)
    (resumed := build()).train()
    assert outcome(resumed) == unbroken


def test_the_last_evaluation_of_a_stopped_run_is_made_up_for_with_its_best_model(build):
    hooks = At("after_train_iter", 1, lambda trainer: trainer.stop()), At("before_val", 1, fail)
    with pytest.raises(ZeroDivisionError):
        build(*hooks, options=BEST).train()
    (resumed := build(options=BEST)).train()
    assert [logged(resumed, "step", mode) for mode in ("train", "eval", "best")] == [[1], [1], [1]]
    assert Path("run/output_best/model.safetensors").exists()


def test_an_epoch_ends_once_across_a_stop_in_its_middle(build):
    build(At("after_train_iter", 1, lambda trainer: trainer.stop())).train()
    (resumed := build()).train()
    ends = [call for call in resumed.hooks[0].calls if "epoch" in call]
    assert ends == ["before epoch 0", "after epoch 0", "before epoch 1", "after epoch 1"]


def test_sighup_is_noted_unless_it_is_ignored():
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        for handler, received in ((signal.SIG_DFL, signal.SIGHUP), (signal.SIG_IGN, 0)):
            signal.signal(signal.SIGHUP, handler)
            with safeguard.StopRequests() as requests:
                assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL
                signal.raise_signal(signal.SIGHUP)
            assert (requests.received, signal.getsignal(signal.SIGHUP)) == (received, handler)
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_weights_that_a_failed_hook_has_changed_are_not_saved(make):
    def swap_and_fail(trainer):
        next(trainer.model.parameters()).data.mul_(2)
        fail(trainer)

    with pytest.raises(ZeroDivisionError):
        make("sft", chats(8), SHORT, callbacks=At("after_train_iter", 2, swap_and_fail), work_dir="run").train()
    assert saved_steps("run") == []


def test_an_update_that_was_not_counted_is_not_saved(make):
    @TRAINERS.register_module(module_name="late-trainer")
    class FailsAfterItsUpdate(SftTrainer):
        def train_step(self, model, inputs):
            super().train_step(model, inputs)
            if self.step == 1:
                fail(self)

    with pytest.raises(ZeroDivisionError):
        make("late", chats(8), SHORT, work_dir="run").train()
    assert saved_steps("run") == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [2]), ({"minutes": 6, "period": {"max_checkpoint_num": None}}, [1, 2, 3]), ({"minutes": None}, [])],
)
def test_a_checkpoint_is_saved_by_time(options, expected, make, monkeypatch):
    trainer = make("sft", chats(8), SHORT | {"train.checkpoint": options}, callbacks=At("before_train_iter", 3, kill))
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: 8 * 60 * trainer.step)})
    monkeypatch.setattr(safeguard, "time", clock)
    with pytest.raises(Killed):
        trainer.train()
    assert saved_steps(trainer.work_dir) == expected


def test_a_sweep_saves_nothing(build):
    with pytest.raises(ZeroDivisionError):
        build(At("after_train_epoch", 4, fail), options={"train.checkpoint": False}).train()
    assert not Path("run/checkpoints").exists()


def test_a_rewards_state_is_that_of_the_saved_step(make):
    breaks = [3]

    @REWARDS.register_module(module_name="counting")
    class Counting:
        calls = 0

        def __call__(self, completions):
            self.calls += 1
            if self.calls in breaks:
                return [10**400] * len(completions)
            return [self.calls + index % 2 for index in range(len(completions))]

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state_dict):
            self.calls = state_dict["calls"]

    options = SHORT | {"train.rewards": "counting", "train.rollout": {"num_generations": 2, "max_new_tokens": 2}}
    with pytest.raises(TrainingError, match="'counting' returned"):
        make("grpo", online.prompts(8), options, work_dir="run").train()
    assert saved_steps("run") == [2]
    breaks.clear()
    (resumed := make("grpo", online.prompts(8), options, work_dir="run")).train()
    assert logged(resumed, "reward") == [1.5, 2.5, 3.5, 4.5]


PLUGIN = """
from datetime import timedelta
from framework import HOOKS, UserError
from framework.core.runtime import distributed
from framework.hooks import Hook
from framework.run import meeting

meeting.HEAD_START_SECONDS = 0

@HOOKS.register_module(force=True)
class FailsAlone(Hook):
    def __init__(self, leaves_a_collective: bool = False):
        self.leaves_a_collective = leaves_a_collective

    def after_train_iter(self, trainer):
        if trainer.step == 2 and distributed.rank() == 1:
            if self.leaves_a_collective:
                meeting.PATIENCE = timedelta(seconds=0.5)
                raise ZeroDivisionError("the others wait for me")
            raise UserError("only here")
        if self.leaves_a_collective:
            distributed.barrier()
"""


def test_one_ranks_failure_is_saved_by_all_and_never_waits_for_good(saved, tmp_path):
    (tmp_path / "failing.py").write_text(PLUGIN)
    common = SHORT | {"model.name_or_path": saved(), "device": "cpu", "plugins": str(tmp_path / "failing.py")}
    common |= {"parallel.type": "FullyShardedDataParallel"}

    def job(work_dir, *hooks):
        options = common | {"train.hooks": list(hooks)}
        return {"options": options, "rows": chats(8), "val": None, "work_dir": str(tmp_path / work_dir)}

    jobs = {
        "whole": job("whole"),
        "broken": job("run", "FailsAlone"),
        "resumed": job("run"),
        "stuck": job("stuck", {"type": "FailsAlone", "leaves_a_collective": True}),
    }
    failures = launch_jobs(2, jobs, tmp_path)
    assert list(failures) == ["stuck"]
    assert "the others wait for me" in failures["stuck"]
    assert (Path("broken.refused").read_text(), saved_steps("stuck")) == ("only here", [])
    assert [line["first_step"] for line in read_log("run", "start")] == [1, 3]
    assert last_weights("run") == last_weights("whole")
