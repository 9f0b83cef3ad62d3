"""The checked config: its frozen sections, and the keys that a plug-in adds to them."""

import copy
import dataclasses
import json
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest

import framework
from framework.config.checker import Checker, Count
from framework.config.fields import Component, may_change_on_resume
from framework.config.frozen import frozen_section
from framework.config.recipe import keys_that_may_change, recipe_changes
from framework.config.schema import RunConfig, with_extra_keys
from framework.config.sections import check_batch_sizes, check_sections
from framework.core import ConfigError

DEFAULTS = SimpleNamespace(model="causal-lm", lr=1e-5, lora_lr=1e-4, global_batch_size=8)
GIVEN = {
    "model": {"name_or_path": "owner/name", "lora": {"r": 4}},
    "dataset": {"train": "rows.jsonl", "columns": ["prompt", None, "completion"]},
    "train": {
        "loss": {"type": "cross-entropy"},
        "optimizer": {"betas": [0.9, 0.95], "options": {"groups": [{"pattern": "bias", "lr": 0}]}},
        "hooks": [{"type": "EarlyStopHook", "metric_key": "loss"}],
        "rollout": {"tools": ["add"]},
        "export": False,
    },
    "evaluation": {"metrics": "ppl"},
    "megatron": {},
}


@dataclass(frozen=True)
class Noise:
    scale: "float" = 0.5
    log_every: "Count" = field(default=10, metadata=may_change_on_resume())


@dataclass(frozen=True)
class Schedule:
    noise: "Noise" = field(default_factory=Noise)


@dataclass
class Keys:
    rounds: "Count"
    schedule: "Schedule" = field(default_factory=Schedule)
    spare: Noise | None = None
    sizes: tuple[int, ...] = (1, 2)
    note: str = field(default="", metadata=may_change_on_resume())
    derived: list[int] = field(default_factory=list, init=False)


def checked(given, config_class=RunConfig):
    Path("rows.jsonl").touch()
    names = "HOOKS", "LR_SCHEDULERS", "METRICS", "MODELS", "OPTIMIZERS", "PARALLEL", "REWARDS"
    checker = Checker()
    registries = {name: getattr(framework, name) for name in names}
    values = check_sections(checker, given, DEFAULTS, registries, config_class=config_class)
    check_batch_sizes(checker, values, DEFAULTS, replicas=1)
    checker.finish()
    return frozen_section(config_class, values)


def with_keys(**train):
    return checked(GIVEN | {"train": GIVEN["train"] | train}, with_extra_keys([Keys]))


def sections_in(value):
    if dataclasses.is_dataclass(value):
        yield value
        for key in dataclasses.fields(value):
            yield from sections_in(getattr(value, key.name))
    elif isinstance(value, tuple):
        for item in value:
            yield from sections_in(item)
    elif isinstance(value, Component):
        yield value


def test_the_saved_values_give_the_same_config_again():
    cfg = checked(GIVEN)
    saved = json.loads(json.dumps(cfg.to_dict()))
    assert saved == cfg.to_dict()
    assert frozen_section(RunConfig, saved) == checked(saved) == cfg
    assert copy.deepcopy(cfg) == pickle.loads(pickle.dumps(cfg)) == cfg
    assert cfg.train.optimizer.options.groups[0].pattern == "bias"
    assert cfg.model.lora.r == cfg.safe_get("model.lora.r") == 4


def test_no_section_can_be_changed():
    cfg = with_keys(rounds=1)
    before = cfg.to_dict()
    sections = [*sections_in(cfg), *sections_in(cfg.train.optimizer.options), cfg.model.lora]
    assert len(sections) > 20
    for section in sections:
        name = next(iter(section)) if isinstance(section, Component) else dataclasses.fields(section)[0].name
        for key in (name, "new_key"):
            with pytest.raises(AttributeError):
                setattr(section, key, 1)
            with pytest.raises(TypeError):
                section[key] = 1
        with pytest.raises(AttributeError):
            delattr(section, name)
    cfg.model["lora"]["r"] = 1
    cfg.train.optimizer["betas"].clear()
    cfg.to_dict()["train"]["rollout"]["tools"].clear()
    cfg.safe_get("dataset.columns").clear()
    assert cfg.to_dict() == before


def test_a_component_does_not_follow_the_values_that_it_was_made_from():
    values = {"lora": {"r": 4}}
    section = Component(values)
    values["lora"]["r"] = 8
    assert section.lora.r == 4


def test_extra_keys_are_typed_and_filled_in():
    cfg = with_keys(rounds=3, schedule={"noise": {"scale": 2}}, spare={})
    assert isinstance(cfg, RunConfig)
    train = cfg.train
    assert (train.rounds, train.schedule, train.spare, train.sizes) == (3, Schedule(Noise(scale=2)), Noise(), (1, 2))
    assert checked(cfg.to_dict(), type(cfg)) == cfg
    assert with_extra_keys([]) is RunConfig


def test_mistakes_in_extra_keys_are_named():
    with pytest.raises(ConfigError) as caught:
        with_keys(schedule={"noise": {"log_every": 0, "scal": 1}}, notes="")
    assert caught.value.problems == [
        "train.rounds: missing. This key is required.",
        "train.schedule.noise.log_every: should be greater than or equal to 1, got 0.",
        "train.schedule.noise.scal: unknown key. Did you mean 'scale'?",
        "train.notes: unknown key. Did you mean 'note'?",
    ]


def test_an_extra_key_may_change_on_resuming_only_if_it_is_marked():
    marked = keys_that_may_change(with_extra_keys([Keys])) - keys_that_may_change()
    assert marked == {"train.note", "train.schedule.noise.log_every", "train.spare.log_every"}
    now = with_keys(rounds=2, note="later", schedule={"noise": {"log_every": 1}})
    assert list(map(str, recipe_changes(with_keys(rounds=1).to_dict(), now))) == ["train.rounds: was 1, now 2"]


@pytest.mark.parametrize(
    ("key_classes", "message"),
    [
        ([dataclasses.make_dataclass("Seeded", ["seed"])], "Seeded declares train.seed, which exists"),
        ([Noise, dataclasses.make_dataclass("Scaled", ["scale"])], "Scaled declares train.scale, which exists"),
        ([dict], "must be a dataclass"),
        ([Noise()], "must be a dataclass"),
    ],
)
def test_what_cannot_be_extra_keys_is_refused(key_classes, message):
    with pytest.raises(TypeError, match=message):
        with_extra_keys(key_classes)
