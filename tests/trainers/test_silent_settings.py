"""Overrides, periods and rules that would otherwise do nothing, or the wrong thing, without a word."""

import pytest
import torch

from framework import TRAINERS
from framework.core import ConfigError
from framework.hooks import Hook
from framework.metrics import METRICS
from framework.metrics.directions import declared_name
from framework.trainers import SftTrainer
from tests.support import oracle
from tests.support.runs import chats, logged, pairs, weights
from tests.support.short_runs import SHORT


@pytest.fixture
def subclass(make):
    def trainer(options=None, **methods):
        TRAINERS.register_module(module_name="own-trainer", module_cls=type("Own", (SftTrainer,), methods), force=True)
        return make("own", chats(4), SHORT | (options or {}), eval_dataset=chats(1, seed=1))

    return trainer


@pytest.mark.slow
def test_modelscopes_optimizer_and_scheduler_are_used(subclass):
    def create(self):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), {}, {}

    trainer = subclass({"train.max_epochs": 2}, create_optimizer_and_scheduler=create)
    trainer.train()
    assert (type(trainer.optimizer), logged(trainer, "lr")) == (torch.optim.SGD, pytest.approx([0.5, 0.5, 0.05, 0.05]))


@pytest.mark.slow
def test_modelscopes_build_optimizer_and_get_metrics_are_used(subclass, saved):
    def build_optimizer(self, cfg, default_args=None):
        cfg.train.optimizer = {"type": "SGD", "lr": 0.5}
        return SftTrainer.build_optimizer(self, cfg, default_args)

    options = {"train.max_iters": 1, "train.optimizer.options.grad_clip": None}
    trainer = subclass(options, build_optimizer=build_optimizer, get_metrics=lambda self: ["loss-metric"])
    results = trainer.train()
    start = weights(oracle.load(saved()))
    change = torch.cat([(tensor - start[name]).flatten() for name, tensor in weights(trainer.model).items()])
    assert float(change.norm()) == pytest.approx(0.5 * results["train_grad_norm"], rel=1e-4)
    assert ("avg_loss" in results, "ppl" in results) == (True, False)


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("build_preprocessor", "LAYOUTS"),
        ("build_dataset", "prepare_dataset"),
        ("get_train_dataloader", "train.dataloader"),
        ("compute_loss", "Objective.loss"),
        ("loss_func", "Objective.loss"),
        ("concatenated_forward", "Objective.loss"),
        ("training_step", "train_step"),
    ],
)
def test_a_method_that_nothing_calls_is_refused_with_ours(name, ours, subclass):
    with pytest.raises(ConfigError, match=rf"Own\.{name}: .*{ours}"):
        subclass(**{name: lambda self: None})


def test_a_helper_may_have_such_a_name_and_a_hook_may_not(subclass):
    trainer = subclass(compute_loss=lambda self: None, train_step=lambda self, model, inputs: self.compute_loss())
    with pytest.raises(ConfigError, match=r"on_step_end: .*after_train_iter"):
        trainer.register_hook(type("Callback", (Hook,), {"on_step_end": lambda self: None})())


@pytest.mark.parametrize(
    ("options", "advice", "fixed"),
    [
        (
            {"evaluation.period.interval": 3},
            "set evaluation.period.by_epoch=false",
            {"evaluation.period.by_epoch": False},
        ),
        ({"train.checkpoint.period.interval": 5}, "Set it to at most 1", {"train.checkpoint.period.interval": 1}),
        ({"evaluation.period": {"by_epoch": False, "interval": 5}}, "at most 4", {"evaluation.period.interval": 4}),
        (
            {"train.hooks": [{"type": "EarlyStopHook", "metric_key": "loss", "interval": 2}]},
            r"set train\.hooks\[0\]\.by_epoch=false",
            {"train.hooks[0].by_epoch": False},
        ),
    ],
)
def test_a_period_that_never_comes_is_refused(options, advice, fixed, make):
    with pytest.raises(ConfigError, match=f"never reaches .*{advice}"):
        make("sft", chats(8), SHORT | options, eval_dataset=chats(1, seed=1)).find_checkpoint()
    make("sft", chats(8), SHORT | options | fixed, eval_dataset=chats(1, seed=1)).find_checkpoint()


@pytest.mark.parametrize(
    ("metric", "key", "direction"),
    [
        ("infonce", "mean_neg", "min"),
        ("infonce", "news/dim64/mean_neg", "min"),
        ("retrieval", "dim64/recall@5", "max"),
        ("reward", "truncated_share", "min"),
        ("reward", "hard/failed_tool_calls", "min"),
        ("reward", "rewards/no_loss", "max"),
        ("reward", "completion_length", None),
    ],
)
def test_each_metric_declares_its_directions(metric, key, direction):
    directions = METRICS.get(metric).directions
    assert directions[declared_name(key, directions)] == direction


def test_auto_follows_the_loss_and_refuses_what_nothing_declares(make):
    def trainer(key):
        options = SHORT | {"train.hooks": [{"type": "EarlyStopHook", "metric_key": key}]}
        return make("dpo", pairs(2), options, eval_dataset=pairs(1, seed=1))

    assert [trainer(key).hooks[-2].rule for key in ("rewards/rejected", "rewards/margins")] == ["min", "max"]
    undeclared = trainer("drift")
    undeclared.baseline_values = {"drift": 1.0}
    with pytest.raises(ConfigError, match=r"train\.hooks\.rule: .*'drift'.* max or min"):
        undeclared.hooks[-2].before_run(undeclared)
