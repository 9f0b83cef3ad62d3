import math
from types import MappingProxyType

import pytest

from framework import METRICS
from framework.core import ConfigError
from framework.hooks import Hook
from framework.metrics import Metric
from tests.support import oracle
from tests.support.runs import KillBefore, Killed, chats, logged, weights

SCORES = [math.nan, 0.2, 0.5, 0.4, 0.51, 0.3, 0.1, 0.9]


@pytest.fixture
def scripted(make):
    """A trainer whose metric `score` is `SCORES[step - 1]`. Its `history` has the weights after each step."""
    current = []

    @METRICS.register_module(module_name="scripted")
    class Scripted(Metric):
        directions = MappingProxyType({"score": "max"})

        def add(self, outputs, inputs): ...

        def evaluate(self):
            return {"score": SCORES[current[-1].step - 1]}

    class History(Hook):
        def after_train_iter(self, trainer):
            trainer.history[trainer.step] = weights(trainer.model)

    def build(options, steps=7):
        common = {"train.max_iters": steps, "train.optimizer.lr": 1e-2, "evaluation.metrics": "scripted"}
        trainer = make("sft", chats(2), common | options, eval_dataset=chats(1), work_dir="run")
        trainer.history = {}
        trainer.register_hook(History())
        current.append(trainer)
        return trainer

    return build


def assert_exported(folder, expected):
    assert all(tensor.equal(expected[name]) for name, tensor in weights(oracle.load(folder)).items())


@pytest.mark.slow
def test_the_best_model_is_exported(scripted):
    trainer = scripted({"train.checkpoint.best": {"metric_key": "score", "rule": "min"}})
    trainer.train()
    assert logged(trainer, "step", "best") == [2, 7]
    assert_exported("run/output_best", trainer.history[7])


@pytest.mark.slow
def test_the_best_so_far_survives_a_resume(scripted):
    options = {"train.checkpoint.best": {"metric_key": "score"}}
    first = scripted(options)
    first.register_hook(KillBefore(6))
    with pytest.raises(Killed):
        first.train()
    second = scripted(options)
    second.train()
    assert logged(second, "step", "best") == [2, 3, 5]
    assert_exported("run/output_best", first.history[5])
    assert_exported("run/output", second.history[7])


@pytest.mark.slow
def test_lower_is_better_for_a_loss(make):
    options = {"train.max_epochs": 3, "train.checkpoint.best.metric_key": "loss"}
    trainer = make("sft", chats(2), options, eval_dataset=chats(2))
    trainer.train()
    assert logged(trainer, "step", "best") == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "last"), [({"patience": 2}, 7), ({"patience": 2, "min_delta": 0.05}, 5)])
def test_early_stopping_saves_exports_and_stays_stopped(settings, last, scripted):
    options = {
        "train.hooks": [{"type": "EarlyStopHook", "metric_key": "score", **settings}],
        "train.dataloader.global_batch_size": 1,
        "evaluation.period.by_epoch": False,
    }
    trainer = scripted(options, steps=8)
    trainer.train()
    assert trainer.folder.checkpoints.latest().state["step"] == last
    scripted(options, steps=8).train()
    assert logged(trainer, "step") == list(range(1, last + 1))
    assert_exported("run/output", trainer.history[last])


@pytest.mark.usefixtures("no_weights")
def test_a_watcher_without_a_key_or_a_validation_set_is_refused_at_once(make):
    with pytest.raises(ConfigError, match=r"train\.hooks: watching 'loss' needs dataset\.val"):
        make("sft", chats(2), {"train.hooks": [{"type": "EarlyStopHook", "metric_key": "loss"}]})
    with pytest.raises(ConfigError, match=r"best\.metric_key: missing"):
        make("sft", chats(2), {"train.checkpoint.best.rule": "max"}, eval_dataset=chats(1))


@pytest.fixture
def evaluations():
    """A list with an item for each evaluation of the metric `counted`, whose result is called `score`."""
    seen = []

    @METRICS.register_module(module_name="counted")
    class Counted(Metric):
        directions = MappingProxyType({"score": "max"})

        def add(self, outputs, inputs): ...

        def evaluate(self):
            seen.append(self)
            return {"score": 1.0}

    return seen


@pytest.mark.parametrize("at_start", ["auto", True, False])
def test_a_wrong_key_costs_one_evaluation_and_no_step(at_start, make, evaluations):
    options = {"evaluation.metrics": "counted", "train.checkpoint.best.metric_key": "scor"}
    trainer = make("sft", chats(2), options | {"evaluation.at_start": at_start}, eval_dataset=chats(1))
    with pytest.raises(ConfigError, match=r"best\.metric_key: evaluation gives no 'scor'\. Did you mean 'score'"):
        trainer.train()
    assert (trainer.step, len(evaluations)) == (0, 1)


def test_a_resumed_run_checks_its_key_only_if_that_has_changed(make, evaluations):
    def build(key, **arguments):
        options = {
            "evaluation.metrics": "counted",
            "train.checkpoint.best.metric_key": key,
            "train.checkpoint.period": {"by_epoch": False, "interval": 1},
            "train.dataloader.global_batch_size": 1,
            "train.export": False,
        }
        return make("sft", chats(2), options, eval_dataset=chats(1), work_dir="run", **arguments)

    with pytest.raises(Killed):
        build("score", callbacks=KillBefore(2)).train()
    assert len(evaluations) == 1
    changed = build("scor")
    with pytest.raises(ConfigError, match="gives no 'scor'"):
        changed.train()
    assert (changed.step, len(evaluations)) == (1, 2)
    build("score").train()
    assert len(evaluations) == 3
