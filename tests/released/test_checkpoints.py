"""Runs that a release left half done. They are never written again: every later release must finish them alike."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from framework import build_trainer
from framework.models import ReferenceTable, fingerprint
from tests.parallel.jobs import launch_jobs
from tests.support import oracle
from tests.support.runs import read_log

FIXTURES = Path(__file__).parents[1] / "checkpoint"


def resume(name, processes=1):
    """Copy a fixture into the working directory, train it to its end, and return its checkpoint's state."""
    if not (FIXTURES / name / "model").exists():
        shutil.copytree(FIXTURES / "format_1" / "model", "model")
    shutil.copytree(FIXTURES / name, ".", dirs_exist_ok=True)
    (path,) = Path("run").glob("checkpoints/*/state.json")
    state = json.loads(path.read_text())
    assert state["format_version"] == 1
    if processes == 1:
        build_trainer(default_args={"cfg_file": "job.json"}).train()
    else:
        job = {"options": json.loads(Path("job.json").read_text()), "rows": None, "val": None}
        assert launch_jobs(processes, {"run": job}, Path.cwd()) == {}
    assert [line["first_step"] for line in read_log("run", "start")] == [1, 3]
    return state


def assert_weights_match(export, unbroken):
    oracle.assert_tensors_match(load_file(f"run/{export}/model.safetensors"), load_file(f"{unbroken}.safetensors"))


def assert_logs_as_the_unbroken_run():
    unbroken = [json.loads(line) for line in Path("unbroken.jsonl").read_text().splitlines()]
    for mode in ("train", "eval", "best"):
        expected = [line for line in unbroken if line["mode"] == mode]
        for line, released in zip(read_log("run", mode), expected, strict=True):
            numbers = {key: value for key, value in released.items() if not isinstance(value, str)}
            # A later release may log more. A reward is a difference of log-probabilities near 100, with their rounding.
            assert {key: line[key] for key in numbers} == pytest.approx(numbers, rel=1e-4, abs=1e-5)


def assert_ends_as_the_unbroken_run():
    assert_logs_as_the_unbroken_run()
    assert_weights_match("output", "unbroken")


def test_a_checkpoint_of_format_version_1_resumes():
    resume("format_1")
    assert_weights_match("output", "unbroken")


@pytest.mark.parametrize(
    ("name", "processes"),
    [("lora", 1), ("kto", 1), ("embedding", 1), pytest.param("megatron", 2, marks=pytest.mark.slow)],
)
def test_a_released_run_reaches_the_same_losses_and_weights(name, processes):
    state = resume(f"format_1_{name}", processes)
    assert_ends_as_the_unbroken_run()
    assert read_log("run", "start")[-1]["max_tokens"] == state["budget"]["max_tokens"] == 160, "the memory plan is lost"


@pytest.mark.slow_except("reward-1")
@pytest.mark.parametrize(
    ("name", "processes"),
    [("grpo", 1), ("distill", 1), ("reward", 1), ("plugin", 1), ("fsdp", 2), ("bf16_base", 1), ("adapter", 1)],
)
def test_a_released_run_with_an_identity_reaches_the_same_losses_and_weights(name, processes, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # As where the runs began.
    state = resume(f"identity_{name}", processes)
    assert_ends_as_the_unbroken_run()
    assert read_log("run", "start")[-1]["max_tokens"] == state["budget"]["max_tokens"] == 160, "the memory plan is lost"
    if name == "plugin":
        assert json.loads(Path("run/spikes.json").read_text()) == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_released_run_in_bf16_keeps_its_rounding_and_its_export_in_fp32():
    """Processors round bf16 products differently, so the update is compared, and not the losses."""
    resume("identity_bf16")
    base, unbroken, export = (
        torch.cat([tensor.flatten() for _, tensor in sorted(load_file(f"{name}.safetensors").items())])
        for name in ("model/model", "unbroken", "run/output/model")
    )
    assert export.dtype == torch.float32
    assert (export - unbroken).norm() < 0.1 * (unbroken - base).norm()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_released_run_of_a_multimodal_model_ends_alike_and_is_exported_whole(family, espalier):
    """The release trained Gemma 3 with its tower attached, and Qwen3.5 as the text-only class."""
    fixture = FIXTURES / f"format_1_{family}"
    resume(fixture.name)
    assert_logs_as_the_unbroken_run()
    published, unbroken = load_file("model/model.safetensors"), load_file("unbroken.safetensors")
    assert unbroken.keys() <= published.keys()
    oracle.assert_tensors_match(load_file("run/output/model.safetensors"), published | unbroken)
    assert espalier("export", fixture / "run", "half", "--model", "model")[0] == 0
    assert load_file("half/model.safetensors").keys() == published.keys()


@pytest.mark.slow
def test_early_stopping_and_the_best_model_keep_their_state():
    state = resume("format_1_kto")
    assert state["hooks"].keys() == {"BestModelHook.1", "EarlyStopHook.1"}
    assert read_log("run")[-1]["step"] == 5 < read_log("run", "start")[-1]["max_iters"]
    assert_weights_match("output_best", "unbroken_best")


@pytest.mark.slow
def test_a_released_reference_cache_is_read_and_nothing_is_scored_again():
    fixture = FIXTURES / "format_1_lora"
    cache = shutil.copytree(fixture / "reference", Path(os.environ["ESPALIER_CACHE"], "reference"))
    (file,) = cache.iterdir()
    if transformers.__version__ != (fixture / "transformers_version.txt").read_text().strip():
        # The file is named by a hash of the model's settings, to which each release of transformers may add.
        model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "format_1" / "model")
        file = file.replace(ReferenceTable(fingerprint(model).whole, "fp32").path)
    resume("format_1_lora")
    reference_pass = read_log("run", "reference")[-1]
    assert (reference_pass["rows"], reference_pass["scored"]) == (16, 0)
    assert list(cache.iterdir()) == [file]
    assert_ends_as_the_unbroken_run()


@pytest.mark.slow
def test_without_the_cache_the_same_rows_are_scored():
    resume("format_1_lora")
    assert read_log("run", "reference")[-1]["scored"] == 16


@pytest.mark.slow
def test_a_new_folder_goes_on_from_a_released_run_with_its_defaults():
    shutil.copytree(FIXTURES / "format_1" / "model", "model")
    shutil.copytree(FIXTURES / "identity_reward", ".", dirs_exist_ok=True)
    (checkpoint,) = Path("run").glob("checkpoints/step-*")
    options = {"train.resume_from": str(checkpoint), "train.work_dir": "later"}
    build_trainer(default_args={"cfg_file": "job.json", "cfg_options": options}).train()
    oracle.assert_tensors_match(load_file("later/output/model.safetensors"), load_file("unbroken.safetensors"))
