"""A plug-in's own config keys, and what else a subclass of a trainer may and may not set."""

import copy
import dataclasses
from pathlib import Path

import pytest

from framework import UserError
from framework.objectives import SftObjective
from framework.trainers import SftTrainer
from tests.support.runs import ONE_STEP, KillBefore, Killed, chats, logged, write_jsonl

PLUGIN = """
from __future__ import annotations

from dataclasses import dataclass

from framework import TRAINERS
from framework.losses import LikelihoodLoss, LossOutput
from framework.objectives import Defaults, Objective
from framework.trainers import EpochBasedTrainer


@dataclass
class ScaleKeys:
    scale: float


@dataclass
class NoteKeys:
    note: str = "none"


class Scaled(Objective):
    layouts = "sft"
    loss_family = LikelihoodLoss
    defaults = Defaults(loss="cross-entropy", lr=2e-5, lora_lr=2e-4)
    extra_keys = ScaleKeys

    def loss(self, output, batch, step):
        return LossOutput(self.cfg.train.scale * super().loss(output, batch, step).loss)


@TRAINERS.register_module(module_name="scaled-trainer")
class ScaledTrainer(EpochBasedTrainer):
    objective_class = Scaled
    extra_keys = NoteKeys
"""


@pytest.fixture
def plugin():
    Path("plugin.py").write_text(PLUGIN)
    return {"plugins": [str(Path("plugin.py").resolve())]}


def test_the_keys_reach_the_objective_and_the_trainer(plugin, make):
    plain = make("sft", chats(4), ONE_STEP)
    scaled = make("scaled", chats(4), plugin | ONE_STEP | {"train.scale": 3})
    plain.train()
    scaled.train()
    assert logged(scaled, "loss")[0] == pytest.approx(3 * logged(plain, "loss")[0], rel=1e-6)
    assert scaled.cfg.train.note == "none"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "train.scale: missing"),
        ({"train.scale": "3"}, "train.scale: should be a valid number"),
        ({"train.scale": 3, "train.notes": "a"}, "train.notes: unknown key. Did you mean 'note'"),
    ],
)
def test_they_are_checked_like_any_other(options, message, plugin, make):
    with pytest.raises(UserError, match=message):
        make("scaled", chats(4), plugin | options)


def test_another_trainer_does_not_take_them(plugin, make):
    with pytest.raises(UserError, match=r"train\.scale: unknown key"):
        make("sft", chats(4), plugin | {"train.scale": 3})


@pytest.mark.slow
def test_a_run_does_not_resume_with_another_value(plugin, make):
    options = plugin | {"train": {"work_dir": "run", "max_epochs": 2, "scale": 3}}
    with pytest.raises(Killed):
        make("scaled", chats(4), options, callbacks=KillBefore(2)).train()
    with pytest.raises(UserError, match=r"train\.scale: was 3, now 4"):
        make("scaled", chats(4), options | {"train.scale": 4}).train()


def test_the_command_takes_them(plugin, command):
    data = write_jsonl("rows.jsonl", chats(4))
    status, _, errors = command("train", data, "plugins=plugin.py", "train.scale=2", "--dry-run", kind="scaled")
    assert status == 0, errors


def test_a_subclass_may_set_loss_and_metrics(saved):
    class Mine(SftTrainer):
        def __init__(self, **arguments):
            self.loss = "mine"
            super().__init__(**arguments)
            self.metrics = ["my own"]

    trainer = Mine(model=saved(), train_dataset=chats(4), eval_dataset=chats(2, seed=1), device="cpu")
    assert trainer.train()["ppl"] > 1
    assert (trainer.loss, trainer.metrics) == ("mine", ["my own"])


def test_the_checked_config_cannot_be_changed(make):
    cfg = make("sft", chats(4)).cfg
    assert cfg.safe_get("train.optimizer.lr") == cfg.train.optimizer.lr == 2e-5
    with pytest.raises(dataclasses.FrozenInstanceError):
        cfg.train.seed = 1
    with pytest.raises(AttributeError):
        cfg.train.optimizer.lr = 1.0


def test_its_lists_and_dicts_cannot_be_changed_either(make):
    options = {"preprocessor.chat_template_kwargs": {"names": ["a"]}, "train.optimizer.betas": [0.9, 0.99]}
    cfg = make("sft", chats(4), options).cfg
    template_options = cfg.preprocessor.chat_template_kwargs
    for change in (template_options.clear, template_options["names"].pop, cfg.train.optimizer.betas.reverse):
        with pytest.raises(dataclasses.FrozenInstanceError, match="cfg_modify_fn"):
            change()
    copy.deepcopy(template_options)["names"].append("b")
    assert cfg.to_dict()["preprocessor"]["chat_template_kwargs"] == {"names": ["a"]}


@dataclasses.dataclass
class Stage:
    at: int = 0

    def __post_init__(self):
        if self.at < 0:
            raise ValueError("a stage cannot begin before the run")


def trainer_with_key(annotation, value, model):
    keys = dataclasses.make_dataclass("Keys", [("own", annotation)])
    trainer_class = type("Mine", (SftTrainer,), {"extra_keys": keys})
    return trainer_class(model=model, train_dataset=chats(2), cfg_options={"train.own": value})


@pytest.mark.parametrize("annotation", [list[Stage], dict[int, float], set[int], Path, Path | None])
def test_a_type_that_would_arrive_as_another_is_refused(annotation, saved):
    with pytest.raises(TypeError, match=r"train\.own of Keys would not arrive as its type"):
        trainer_with_key(annotation, None, saved())


def test_a_nested_section_arrives_as_its_class_and_checks_itself(saved):
    assert trainer_with_key(Stage | None, {"at": 2}, saved()).cfg.train.own == Stage(2)
    with pytest.raises(UserError, match="train: a stage cannot begin"):
        trainer_with_key(Stage, {"at": -1}, saved())


def test_prepare_dataset_sees_the_tokenized_data(saved):
    class Shortest(SftObjective):
        def prepare_dataset(self, rows):
            return [row for row in rows if row.length < self.data.longest]

    trainer = type("Mine", (SftTrainer,), {"objective_class": Shortest})(model=saved(), train_dataset=chats(4))
    assert len(trainer.data.train.examples) == 3


def test_an_objective_that_makes_its_own_rows_reports_no_loss_of_the_given_ones(saved):
    class FirstRowOnly(SftObjective):
        samples_rows = True

        def prepare_step(self, rows, engine):
            return super().prepare_step(rows[:1], engine)

    trainer_class = type("Mine", (SftTrainer,), {"objective_class": FirstRowOnly})
    assert list(trainer_class(model=saved(), train_dataset=chats(2), eval_dataset=chats(3)).evaluate()) == ["ppl"]
