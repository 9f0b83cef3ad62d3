"""Help and mistakes in a config need no torch, which alone takes longer to import than they may."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import framework
from framework.cli import COMMANDS
from framework.cli.precheck import precheck
from framework.cli.signatures import stand_in_registries
from framework.core import Config, ConfigError
from framework.core.config.checker import defaults_of, parameter_names
from tests.support.runs import pairs, write_jsonl

ROOT = Path(__file__).parents[2]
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


def config(saved, options):
    cfg = Config({"model": {"name_or_path": saved()}, "dataset": {"train": write_jsonl("pairs.jsonl", pairs(2))}})
    cfg.merge_from_dict({"train.type": "dpo-trainer", **options})
    return cfg


def test_the_stand_ins_have_the_real_names_options_and_defaults():
    for name, registry in stand_in_registries().items():
        registered = getattr(framework, name).modules["default"].items()
        real = {key: component for key, component in registered if not component.__module__.startswith("tests.")}
        assert registry.modules["default"].keys() == real.keys()
        for key, component in registry.modules["default"].items():
            assert parameter_names(component) == parameter_names(real[key])
            if name == "TRAINERS":
                for field in ("loss", "model", "lr", "lora_lr", "global_batch_size"):
                    assert getattr(component.objective, field) == getattr(real[key].objective, field)
            else:
                (required, defaults), theirs = defaults_of(component), defaults_of(real[key])
                assert required == theirs[0]
                assert all(theirs[1][option] == value for option, value in defaults.items())


def test_it_finds_what_the_trainer_finds(saved):
    with pytest.raises(ConfigError) as quick:
        precheck(config(saved, MISTAKES))
    with pytest.raises(ConfigError) as whole:
        framework.build_trainer(default_args={"cfg_file": config(saved, MISTAKES)})
    assert sorted(quick.value.problems) == sorted(whole.value.problems)
    assert len(quick.value.problems) > 15


@pytest.mark.parametrize(
    "options",
    [
        {"train.loss": {"type": "hinge", "label_smoothing": 0}},
        {"train.loss": {"type": ["sigmoid", "sft"], "loss_weights": [1, 2]}},
        {"train.optimizer": {"type": "SGD", "lr": 1, "momentum": 0.9}, "train.lr_scheduler": "cosine"},
        {"train.hooks": ["IterTimerHook"], "train.dataloader.workers_per_gpu": 2},
    ],
)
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
print(statuses + [len(sys.modules.keys() & {{"torch", "transformers", "numpy"}})])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [0] * (1 + len(COMMANDS)) + [2, 2, 2, 0]
