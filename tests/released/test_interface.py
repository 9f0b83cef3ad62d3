"""Code, configs and commands that were written for release 0.1.0 keep working.

When one of these tests fails, restore the name or add an alias in `framework/compat/`. Do not edit `interface.json`.
"""

import importlib
import importlib.util
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.released import interface
from tests.released.compare import breaks, takes_the_same_calls
from tests.support.runs import read_log

RELEASED = json.loads(interface.SNAPSHOT.read_text(encoding="utf-8"))
COMMAND_INTERNALS = "framework.cli.benchmark.", "framework.cli.report.", "framework.cli.signatures"


def assert_honoured(section, present):
    if problems := breaks(RELEASED[section], present):
        pytest.fail("\n".join([f"{section} breaks the released interface:", *problems]), pytrace=False)


@pytest.mark.parametrize("package", [section for section in RELEASED if section.startswith("framework")])
def test_exported_names_keep_their_arguments_and_members(package):
    present = interface.describe_package(package)
    if package == "framework.models":  # An export's dtype now follows its base's, as the changelog says.
        assert present["export_model"]["arguments"].pop() == "how=(True, 'auto')"
        present["export_model"]["arguments"].append("how=(True, 'fp32')")
    assert_honoured(package, present)


def test_every_module_path_imports():
    # The workers behind two commands were never offered for import. The commands' own flags are pinned below.
    present = {path: {} for path in RELEASED["modules"] if path.startswith(COMMAND_INTERNALS)}
    for path in RELEASED["modules"].keys() - present.keys():
        try:
            # Importing `__main__` would run the command.
            if importlib.util.find_spec(path) if path.endswith("__main__") else importlib.import_module(path):
                present[path] = {}
        except ModuleNotFoundError as error:
            if not error.name.startswith("framework"):  # An optional dependency, such as Triton, is not installed.
                present[path] = {}
    assert_honoured("modules", present)


def test_registered_names_keep_their_options():
    assert_honoured("registries", interface.describe_registries())


def test_commands_keep_their_flags():
    present = interface.describe_commands()
    assert present["export --dtype"]["default"] == "'auto'"  # It now follows the base's, as the changelog says.
    present["export --dtype"]["default"] = "'fp32'"
    assert_honoured("commands", present)


def test_config_keys_keep_their_defaults():
    present = interface.describe_config()
    # Compiling changes the speed alone, and long runs now choose it by themselves.
    for name in [name for name in present if name.endswith(": train.compile")]:
        assert present[name] == {"default": "auto"}
        present[name] = {"default": False}
    # An export now has its base's dtype, in which a server keeps the whole update. A half-done run keeps fp32.
    for name in [name for name in present if name.endswith(": train.export.dtype")]:
        assert present[name] == {"default": "auto"}
        present[name] = {"default": "fp32"}
    assert_honoured("config", present)


def test_settings_overrides_and_hooks_work_as_documented():
    assert_honoured("extending", interface.describe_extending())


def test_the_released_plugin_trains_unchanged(saved, espalier):
    shutil.copytree(Path(__file__).with_name("configs"), "configs")
    status, _, errors = espalier("train", "configs/custom.json", f"model.name_or_path={saved()}", "device=cpu")
    assert status == 0, errors
    steps = read_log("work_dirs/custom")
    assert steps[0]["loss"] == pytest.approx(1, abs=0.01)  # The squared hinge of a margin of zero.
    assert 0 <= read_log("work_dirs/custom", "eval")[-1]["win_rate"] <= 1
    spikes = [line["step"] for line in steps if line["grad_norm"] > 1]
    assert json.loads(Path("work_dirs/custom/spikes.json").read_text()) == spikes
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (saved(), "work_dirs/custom/output"))
    assert {name for name in before if not before[name].equal(after[name])} == {n for n in before if ".1." in n}


@pytest.mark.parametrize(
    ("section", "name", "mutation"),
    [
        ("framework", "build_trainer", {"arguments": ["name", "options=None"]}),
        ("framework.hooks", "Hook.before_lunch", {}),
        ("framework.hooks", "Hook.PRIORITY", {"value": "51"}),
        ("framework.hooks", "EarlyStopHook", {"bases": ["Metric"]}),
        ("framework.trainers", "DpoTrainer.is_main", {"arguments": ["self"]}),
        ("registries", "LOSSES default sigmoid", {"options": {"beta": 0.2}}),
        ("registries", "LOSSES default sigmoid", {"options": {"gamma": None}}),
        ("registries", "HOOKS default EarlyStopHook", {"required": []}),
        ("commands", "infer --device", {"choices": ["cpu", "tpu"]}),
        ("commands", "infer --batch-size", {"default": "32"}),
        ("config", "dpo-trainer: train.seed", {"default": 0}),
        ("extending", "hook stages", {"order": ["before_run", "after_init"]}),
    ],
)
def test_the_comparison_notices_a_mutated_snapshot(section, name, mutation):
    entries = RELEASED[section]
    assert breaks(entries, entries) == []
    (problem,) = breaks(entries | {name: entries.get(name, {}) | mutation}, entries)
    assert problem.startswith(f"{name}: ")


@pytest.mark.parametrize(
    ("before", "now", "allowed"),
    [
        ("a b=1", "a b=1 c=2", True),
        ("a b=1", "a b=1 * c=2 **kwargs", True),
        ("a * b=1 c=2", "a * c=2 b=1", True),
        ("a **kwargs", "a b=1 **kwargs", True),
        ("a b=1", "a c=2 b=1", False),
        ("a b=1", "a b=2", False),
        ("a b=1", "a b", False),
        ("a b=1", "a * b=1", False),
        ("a b", "a b /", False),
        ("a b", "b a", False),
        ("a", "a b", False),
        ("a", "a * b", False),
        ("a **kwargs", "a", False),
        ("a *args", "a b=1 *args", False),
    ],
)
def test_only_optional_arguments_may_be_added(before, now, allowed):
    assert takes_the_same_calls(before.split(), now.split()) == allowed
