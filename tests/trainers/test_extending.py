"""Users' components, overrides and objects take part in the one loop."""

import json
import math
from pathlib import Path

import pytest
import torch

from framework import HOOKS, LAYOUTS, METRICS, PARALLEL, TRAINERS, build_trainer
from framework.core import ConfigError, TrainingError
from framework.data import Document, Layout
from framework.hooks import Hook
from framework.metrics import Metric
from framework.parallel import Strategy
from framework.trainers import SftTrainer
from tests.support import oracle, tiny
from tests.support.runs import chats, logged, pairs, weights, write_jsonl

PLUGIN = """
import torch
from framework import LOSSES
from framework.losses import PreferenceLoss

@LOSSES.register_module(module_name="squared-hinge")
class SquaredHinge(PreferenceLoss):
    def per_pair(self, chosen, rejected):
        return torch.relu(1 - self.beta * (chosen - rejected)) ** 2
"""


@pytest.mark.slow
def test_a_loss_from_a_plugin_file(make, saved):
    Path("json.py").write_text(PLUGIN)
    options = {"plugins": ["json.py"], "ref_model": saved(seed=1), "train.loss": {"type": "squared-hinge", "beta": 0.2}}
    trainer = make("dpo", pairs(4), options)
    trainer.train()
    ours, theirs = (oracle.pair_logps(oracle.load(saved(seed=s)), tiny.tokenizer(), pairs(4)) for s in (0, 1))
    chosen, rejected = (ours - theirs).unbind(1)
    expected = (1 - 0.2 * (chosen - rejected)).clamp(min=0).square().mean()
    assert logged(trainer, "loss") == pytest.approx([expected.item()], rel=1e-4)


def test_a_broken_plugin_is_named_with_its_line(make):
    Path("broken.py").write_text("x = 1\ny = z\n")
    with pytest.raises(ConfigError, match=r"plugins: cannot import 'broken\.py' at .*line 2: NameError"):
        make("sft", chats(2), {"plugins": ["broken.py"]})


def test_hooks_run_by_stage_and_priority(make):
    calls = []

    @HOOKS.register_module()
    class Tracer(Hook):
        def __init__(self, name: str):
            for stage in ("after_init", "before_run", "after_run", "before_epoch", "after_epoch", "after_iter"):
                setattr(self, stage, lambda trainer, stage=stage: calls.append((name, stage, trainer.iter)))

    hooks = [{"type": "Tracer", "name": "late", "priority": "LOW"}, {"type": "Tracer", "name": "early"}]
    make("sft", chats(4), {"train.hooks": hooks, "train.dataloader.global_batch_size": 2}).train()
    stages = [("after_init", 0), ("before_run", 0), ("before_epoch", 0), ("after_iter", 0), ("after_iter", 1)]
    stages += [("after_epoch", 1), ("after_run", 1)]
    assert calls == [(name, *stage) for stage in stages for name in ("early", "late")]
    with pytest.raises(ConfigError, match=r"train\.hooks\[0\]\.nmae: unknown key\. Did you mean 'name'"):
        make("sft", chats(4), {"train.hooks": [{"type": "Tracer", "nmae": "x"}]})


def test_a_metric_a_layout_and_a_strategy(make):
    @METRICS.register_module(module_name="labels")
    class Labels(Metric):
        count = 0

        def add(self, outputs, inputs):
            self.count += int(outputs["lengths"].sum())

        def evaluate(self):
            return {"labels": self.count}

    @LAYOUTS.register_module("sft", "article")
    class Article(Layout):
        fields = ("title", "text")

        def read(self, row):
            return [Document(f"{row['title']}:{row['text']}")]

    @PARALLEL.register_module(module_name="Counting")
    class Counting(Strategy):
        steps = 0

        def forward_backward(self, *arguments):
            self.steps += 1
            return super().forward_backward(*arguments)

    rows = [{"title": "AB", "text": "CDE"}]
    trainer = make("sft", rows, {"evaluation.metrics": "labels", "parallel.type": "Counting"}, eval_dataset=rows)
    trainer.train()
    assert logged(trainer, "labels", "eval") == [len("B:CDE") + 1]
    assert trainer.engine.load().strategy.steps == 1


def test_a_subclass_overrides_the_config_the_model_and_the_wrapper(make):
    @TRAINERS.register_module(module_name="head-only-trainer")
    class HeadOnly(SftTrainer):
        def rebuild_config(self, cfg):
            cfg.train.max_epochs = 2
            return cfg

        def build_model(self):
            model = super().build_model()
            model.model.requires_grad_(False)
            return model

        def to_parallel(self, model):
            return torch.nn.Sequential(model)

    trainer = make("head-only", chats(2))
    before = weights(trainer.model)
    trainer.train()
    assert logged(trainer, "step") == [1, 2]
    assert [name for name, now in weights(trainer.model).items() if not now.equal(before[name])] == ["lm_head.weight"]


def test_a_model_an_optimizer_and_a_data_set_passed_as_objects():
    from datasets import Dataset

    model, tokenizer = tiny.model(), tiny.tokenizer()
    expected = oracle.sft_loss(model, tokenizer, chats(4)).item()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def three_epochs(cfg):
        cfg.merge_from_dict({"device": "cpu", "train": {"max_epochs": 3, "precision": "fp32"}})
        return cfg

    arguments = {
        "model": model,
        "tokenizer": tokenizer,
        "train_dataset": Dataset.from_list(chats(4)),
        "optimizers": (optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)),
        "cfg_modify_fn": three_epochs,
        "work_dir": Path("run"),
    }
    trainer = build_trainer("trainer", default_args=arguments)
    trainer.train()
    assert logged(trainer, "loss")[0] == pytest.approx(expected, rel=1e-5)
    assert logged(trainer, "lr") == [0.5, 0.25, 0.125]


def test_a_passed_scheduler_gets_no_warm_up_that_nobody_asked_for(make):
    model = tiny.model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizers = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 100)
    trainer = make("sft", chats(1), {"train.max_epochs": 10}, model=model, optimizers=optimizers)
    trainer.train()
    assert logged(trainer, "lr") == [0.01] * 10


@pytest.mark.slow
def test_the_written_config_is_whole_and_gives_the_same_run(make):
    first = make("dpo", None, {"dataset.train": write_jsonl("pairs.jsonl", pairs(10)), "model.lora": {}})
    first.train()
    written = Path(first.work_dir, "config.json")
    assert json.loads(written.read_text())["train"]["loss"]["beta"] == 0.1
    second = build_trainer(default_args={"cfg_file": written, "work_dir": "again"})
    second.train()
    assert logged(second, "loss") == logged(first, "loss")


def test_a_loss_that_is_not_finite_stops_the_run_before_the_update(make):
    trainer = make("sft", chats(2))
    before = weights(trainer.model)
    trainer.objective.criterion.per_token = lambda logps: logps * math.inf
    with pytest.raises(TrainingError, match=r"(?s)step 1 gave loss -inf.*dataset\.train, row 2"):
        trainer.train()
    assert all(now.equal(before[name]) for name, now in weights(trainer.model).items())


def test_an_optimizer_of_another_model_is_refused(make):
    with pytest.raises(ConfigError, match="parameters of another model"):
        make("sft", chats(1), optimizers=(torch.optim.SGD(tiny.model().parameters(), lr=0.1), None)).train()
