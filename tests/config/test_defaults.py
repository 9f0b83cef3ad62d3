"""Setting one key changes no other default, and a begun run keeps the defaults that it began with."""

import dataclasses
import random
import typing
from dataclasses import dataclass, field

import pytest

from framework import LR_SCHEDULERS, OPTIMIZERS, Config, UserError
from framework.config import Checker, Lora, RunConfig
from framework.config.checker import defaults_of
from framework.config.optimizing import AnyOptimizer, AnyScheduler
from framework.config.sections import check_sections
from framework.config.signature import read_signature, section_class, union_members
from framework.objectives import SftObjective
from framework.rl.source import check_rollout
from framework.run.changed_defaults import CHANGED_DEFAULTS, keep_earlier_defaults, with_new_keys
from framework.trainers import resolve
from tests.support.runs import KillBefore, Killed, chats, logged, pairs

WARMUP = "train.lr_scheduler.options.warmup"
ABSENT = object()


def leaves(section, prefix=""):
    """Yield each key of the schema, with values of which some will suit it."""
    for name, parameter in read_signature(section).parameters.items():
        if subsection := section_class(parameter.annotation):
            yield from leaves(subsection, f"{prefix}{name}.")
        else:
            members = union_members(parameter.annotation)
            named = [value for member in members for value in typing.get_args(member) if isinstance(value, str)]
            default = [] if isinstance(parameter.default, tuple) else [parameter.default]
            yield prefix + name, [*default, *named, True, False, 3, 0.5, "x"]


def flat(value, key=""):
    if isinstance(value, dict) and value:
        return {inner: one for name, item in value.items() for inner, one in flat(item, f"{key}.{name}").items()}
    return {key[1:]: value}


def filled(options):
    """Return the config with its defaults, or None if a key of `options` is refused."""
    cfg = Config({"model": {"name_or_path": "acme/tiny"}})
    cfg.merge_from_dict(options)
    checker = Checker()
    values = check_sections(checker, cfg.to_dict(), SftObjective.defaults, resolve._REGISTRIES, ["train"])
    return flat(values) if all(map(checker.is_valid, options)) else None


def changed_besides(key, before, after):
    """A section that was off gains keys, and another `type` has other arguments, so only shared keys are compared."""
    lost = {name for name in before.keys() - after.keys() if ".options." in name and not name.startswith(key)}
    return lost | {name for name in before.keys() & after.keys() if before[name] != after[name] and name != key}


SCHEMA = {
    **dict(leaves(RunConfig)),
    **dict(leaves(Lora, "model.lora.")),
    **dict(leaves(AnyOptimizer, "train.optimizer.")),
    **dict(leaves(AnyScheduler, "train.lr_scheduler.")),
    "train.lr_scheduler.min_lr_ratio": [0.0, 0.5],
    "train.optimizer.eps": [0.5],
}


@pytest.mark.slow
def test_setting_one_key_changes_no_other_default():
    base = {"model.lora": {}}  # The default rate follows from whether there is an adapter.
    before = filled(base)
    generator = random.Random(0)
    tried = set()
    for key in sorted(SCHEMA.keys() - {"model"}):
        for value in [SCHEMA[key][0], *generator.sample(SCHEMA[key][1:], len(SCHEMA[key]) - 1)]:
            if value != before.get(key, ABSENT) and (after := filled(base | {key: value})):
                assert changed_besides(key, before, after) == set(), (key, value)
                tried.add(key)
                break
    assert len(tried) > 0.8 * len(SCHEMA)


@pytest.mark.parametrize(("key", "registry"), [("train.lr_scheduler", LR_SCHEDULERS), ("train.optimizer", OPTIMIZERS)])
def test_naming_a_type_changes_no_documented_default(key, registry):
    before = filled({})
    documented = [name for name in before if ".options." in name or name.endswith("weight_decay")]
    for kind, component in registry.modules["default"].items():
        after = filled({f"{key}.type": kind})
        has_decay = key != "train.optimizer" or "weight_decay" in defaults_of(component)[1]
        names = [name for name in documented if has_decay or not name.endswith("weight_decay")]
        assert [after.get(name) for name in names] == [before[name] for name in names], kind


@dataclass(frozen=True)
class Pace:
    unit: str = "epoch"
    every: int = 1


@dataclass(frozen=True)
class Keys:
    pace: Pace = field(default_factory=lambda: Pace(unit="step"))


def test_one_key_of_a_plugins_section_keeps_that_sections_own_defaults():
    assert Checker().section(Keys, {"pace": {"every": 5}}, "train")["pace"] == dataclasses.asdict(Pace("step", 5))


@pytest.mark.parametrize("section", ["checkpoint", "export"])
def test_a_switch_and_the_keys_of_its_section_keep_each_other(section):
    switch = {f"train.{section}": False}
    inner = {f"train.{section}.x": 1}
    for options in (switch | inner, inner | switch):
        cfg = Config()
        cfg.merge_from_dict(options)
        assert cfg.train[section] == {"enabled": False, "x": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.lora.rank": 8}, r"model\.lora\.rank: unknown key\. Here it is 'model\.lora\.r'"),
        ({"model.lora": False}, r"model\.lora: .* Write \{\} for its defaults, or null to turn it off"),
        ({"task": "text-classification"}, "task: it is 'text-classification', and sft-trainer makes a model for"),
        ({"task": "sentence-embedding"}, r"Set train\.type to embedding-trainer"),
        ({"task": "chat", "train.type": "reward-trainer"}, "task: it is 'chat', and reward-trainer makes"),
    ],
)
def test_what_would_train_another_model_is_refused_with_its_fix(options, message, make):
    kind = options.get("train.type", "sft-trainer").removesuffix("-trainer")
    with pytest.raises(UserError, match=message):
        make(kind, chats(2), options)


def test_a_task_that_the_trainer_serves(make):
    assert make("dpo", pairs(2), {"task": "chat"}).cfg.task == "chat"


@pytest.mark.slow
def test_cosine_warms_up_unless_the_run_began_without(make):
    options = {"train.lr_scheduler.type": "cosine", "train.max_iters": 20, "train.export": False}

    def rates(work_dir, steps, **more):
        trainer = make("sft", chats(1), options | more, work_dir=work_dir, callbacks=KillBefore(steps + 1))
        with pytest.raises(Killed):
            trainer.train()
        return logged(trainer, "lr"), trainer.kept_defaults

    assert rates("new", 3) == (pytest.approx([2e-6, 1.1e-5, 2e-5]), ())
    rates("begun", 1, **{WARMUP: None})
    assert rates("begun", 2) == (pytest.approx([2e-5, 2e-5 * 0.993844]), (WARMUP,))
    with pytest.raises(UserError, match=f"{WARMUP}: was null"):
        rates("begun", 3, **{WARMUP: {}})


@pytest.mark.parametrize("changed", CHANGED_DEFAULTS, ids=lambda changed: changed.key)
def test_a_begun_run_keeps_each_changed_default_that_the_config_leaves_open(changed):
    kind = "embedding" if changed.key == "model.document_prompt_name" else "sequence-classifier"
    model = {"type": kind, "name_or_path": "acme/tiny"}
    given = Config(dict.fromkeys(("model", "ref_model", "teacher"), model))
    given.merge_from_dict({"dataset.val_ratio": 0.5, "train.optimizer": {"type": "Muon"}})
    given.merge_from_dict({"train.rewards": "math", "train.rollout.engine": {"type": "vllm", "url": "http://a"}})
    today = check_sections(Checker(), given.to_dict(), SftObjective.defaults, resolve._REGISTRIES)
    check_rollout(Checker(), today["train"])
    assert Config(today).safe_get(changed.key, ABSENT) not in (ABSENT, changed.earlier)
    assert list(keep_earlier_defaults(Config(today).to_dict(), given, with_new_keys(today))) == []

    stored = Config(today)
    parent, _, name = changed.key.rpartition(".")
    if changed.is_new_key:
        del stored.safe_get(parent)[name]
    else:
        stored.safe_get(parent)[name] = changed.earlier
    stored = with_new_keys(stored)
    values = Config(today).to_dict()
    assert list(keep_earlier_defaults(values, given, stored)) == [changed.key]
    assert values == stored
    given.merge_from_dict({changed.key: "chosen"})
    assert list(keep_earlier_defaults(today, given, stored)) == []


def test_a_reward_model_that_began_with_one_epoch_can_be_extended_by_steps():
    stored = {"model": {"type": "sequence-classifier"}, "train": {"max_epochs": 1}}
    values = {"train": {"max_epochs": None, "max_iters": 50}}
    assert list(keep_earlier_defaults(values, Config({"train": {"max_iters": 50}}), stored)) == []
