"""Help and mistakes in a config need no torch, which alone takes longer to import than they may."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

import framework
from framework.cli import COMMANDS, schema_file
from framework.cli.precheck import DefinitionChecker, precheck
from framework.config import Config, modelscope_keys
from framework.config.checker import Checker, parameter_names
from framework.config.sections import SHARED_KEYS, SUPPLIED_ARGUMENTS
from framework.core import ConfigError
from tests.support.runs import pairs, write_jsonl

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads(schema_file.SCHEMA_FILE.read_text(encoding="utf-8"))
MISTAKES = {
    "train.max_epoch": 1,
    "train.loss": {"type": "robust", "bta": 1, "beta": -1, "label_smoothing": 0.7, "f_divergence_type": "kl"},
    "train.optimizer": {"learning_rate": 1, "lr": "1e-4", "options": {"grad_clip": 1}},
    "train.lr_scheduler": {"type": "StepLR", "gama": 1},
    "train.hooks": [{"type": "EarlyStopHook", "patience": 0}, "Nothing", {"type": "TextLoggerHook", "intervall": 1}],
    "train.dataloader": {"global_batch_size": 4, "batch_size_per_gpu": 3},
    "model.lora": {"rank": 4},
    "ref_model": "./nowhere",
    "dataset.val": "nowhere.jsonl",
    "evaluation.metrics": ["pll", {"type": "retrieval", "k": 0}],
    "parallel": {"type": "DeepSpeed", "stage": 4},
}

ACCEPTED = [
    {"train.loss": {"type": "hinge", "label_smoothing": 0}},
    {"train.loss": {"type": ["sigmoid", "sft"], "loss_weights": [1, 2]}, "$schema": "config.schema.json"},
    {"train.optimizer": {"type": "SGD", "lr": 1, "momentum": 0.9}, "train.lr_scheduler": "cosine"},
    {"train.hooks": ["IterTimerHook"], "train.dataloader.workers_per_gpu": 2},
    {"model.lora": {"r": 4.0}, "train.lr_scheduler": {"type": "StepLR", "step_size": 1e1}},
]


def config(saved, options):
    cfg = Config({"model": {"name_or_path": saved()}, "dataset": {"train": write_jsonl("pairs.jsonl", pairs(2))}})
    cfg.merge_from_dict({"train.type": "dpo-trainer", **options})
    return cfg


def problems(checker, registry, section):
    checker.component(
        registry, section, "key", SUPPLIED_ARGUMENTS.get(registry.name, ()), SHARED_KEYS.get(registry.name)
    )
    # pydantic words a tuple of the wrong length in its own way.
    wrong_length = r": .*(Field required|Tuple should have|should have \d items).*, got"
    return sorted(re.sub(wrong_length, ": the length is wrong, got", problem) for problem in checker.problems)


def without_torch(document):
    definitions = {
        name: definition
        for name, definition in document["$defs"].items()
        if name not in schema_file.TORCH_REGISTRIES and not definition.get(schema_file.FROM_TORCH)
    }
    return document | {"$defs": definitions, schema_file.TORCH_VERSION: None}


@pytest.mark.slow
def test_the_schema_is_fresh():
    # In another process, since tests register components of their own.
    subprocess.run([sys.executable, ROOT / "tools/generate_schema.py", "fresh.json"], check=True)
    fresh, shipped = json.loads(Path("fresh.json").read_text(encoding="utf-8")), SCHEMA
    if fresh[schema_file.TORCH_VERSION] != shipped[schema_file.TORCH_VERSION]:
        fresh, shipped = without_torch(fresh), without_torch(shipped)
    assert fresh == shipped, "Run: python tools/generate_schema.py"


@pytest.mark.slow
@pytest.mark.parametrize("name", schema_file.COMPONENT_REGISTRIES)
def test_the_definitions_give_the_messages_of_the_real_classes(name):
    definitions = schema_file.load_definitions()[name]
    real = getattr(framework, name)
    assert definitions.modules["default"]
    for kind in definitions.modules["default"]:
        keys = [*sorted(parameter_names(real.get(kind))), "options", "grad_clip", "unheard_of"]
        values = None, True, -1, 0, 0.5, 2, "", "x", [0.5, 0], [1, "x", 3], {"r": -1}, math.inf
        for section in [kind, *({"type": kind, **dict.fromkeys(keys, value)} for value in values)]:
            assert problems(DefinitionChecker(), definitions, section) == problems(Checker(), real, section)


def test_another_torchs_classes_are_left_to_the_trainer(saved, monkeypatch):
    monkeypatch.setattr(schema_file, "installed_torch_version", lambda: "9.0.0")
    precheck(config(saved, {"train.optimizer": {"type": "Future", "lr": 1}, "train.lr_scheduler": "StepLR"}))
    groups = [{"pattern": "bias", "weight_decay": 0}]
    precheck(config(saved, {"train.optimizer": {"type": "SGD", "lr": 1, "options": {"groups": groups}}}))
    options = {"train.optimizer": {"novel": 1, "options": {"clip": 1}}, "train.lr_scheduler.min_lr_ratio": 2}
    with pytest.raises(ConfigError) as caught:
        precheck(config(saved, options))
    keys = [problem.partition(":")[0] for problem in caught.value.problems]
    assert keys == ["train.optimizer.options.clip", "train.lr_scheduler.min_lr_ratio"]


def test_a_plugins_components_and_keys_are_left_to_the_trainer(saved):
    options = {"plugins": ["mine.py"], "train.type": "mine", "train.loss": "mine", "train.own_key": 1}
    precheck(config(saved, options))
    with pytest.raises(ConfigError, match=r"^train\.seed: should be a valid integer"):
        precheck(config(saved, options | {"train.seed": "1"}))


@pytest.mark.slow
def test_an_editor_accepts_the_examples_and_marks_mistakes(saved):
    Draft202012Validator.check_schema(SCHEMA)
    validator = Draft202012Validator(SCHEMA)
    for path in [*ROOT.glob("configs/*.json"), *ROOT.glob("configs/*.yaml")]:
        cfg = Config.from_file(path)
        modelscope_keys.translate(cfg)
        validator.validate(cfg.to_dict())
    for options in ACCEPTED[1:3]:
        validator.validate(config(saved, options).to_dict())
    for key in ("train.max_epoch", "train.loss", "train.hooks", "model.lora", "evaluation.metrics", "parallel"):
        assert not validator.is_valid(config(saved, {key: MISTAKES[key]}).to_dict())


def test_every_key_of_the_fixed_sections_has_a_description():
    for section in [SCHEMA, *(definition for definition in SCHEMA["$defs"].values() if "title" in definition)]:
        assert [key for key, entry in section["properties"].items() if not entry.get("description")] == []


def test_it_finds_what_the_trainer_finds(saved):
    with pytest.raises(ConfigError) as quick:
        precheck(config(saved, MISTAKES))
    with pytest.raises(ConfigError) as whole:
        framework.build_trainer(default_args={"cfg_file": config(saved, MISTAKES)})
    expected = whole.value.problems
    if SCHEMA[schema_file.TORCH_VERSION] != schema_file.installed_torch_version():
        expected = [
            problem for problem in expected if not re.match(r"train\.(optimizer|lr_sch\w+)\.(?!options)", problem)
        ]
    assert sorted(quick.value.problems) == sorted(expected)
    assert len(whole.value.problems) > 15


@pytest.mark.parametrize("options", ACCEPTED)
def test_it_passes_what_the_trainer_passes(options, saved):
    precheck(config(saved, options))
    assert framework.build_trainer(default_args={"cfg_file": config(saved, options)}).max_iters == 1


def test_neither_help_nor_a_mistake_imports_torch(saved):
    config(saved, MISTAKES).dump("bad.json")
    calls = [
        ["--help"],
        *([name, "--help"] for name in COMMANDS),
        *([name, "bad.json"] for name in ("train", "eval", "preview")),
    ]
    script = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from framework.cli import main
statuses = []
for call in {calls!r}:
    try:
        statuses.append(main(call))
    except SystemExit as stop:
        statuses.append(stop.code)
print(statuses + [len(sys.modules.keys() & {{"torch", "transformers", "numpy", "jsonschema"}})])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [0] * (1 + len(COMMANDS)) + [2, 2, 2, 0]


def test_unchecked_options_beside_an_unknown_optimizer_give_a_message(saved, monkeypatch):
    # With any other torch, the optimizer's name is left to the trainer.
    monkeypatch.setattr(schema_file, "installed_torch_version", lambda: SCHEMA[schema_file.TORCH_VERSION])
    options = {"train.optimizer": {"type": "Adm", "options": {"cumulative_iters": "2"}}}
    with pytest.raises(ConfigError, match="'Adm' is not in OPTIMIZERS"):
        precheck(config(saved, options))
