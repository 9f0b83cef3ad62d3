"""Training against a real vLLM, if ESPALIER_VLLM_ENV names an environment that `tools/real_vllm.py build` has made."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from framework import Config
from framework.core.errors import ConfigError, TrainingError
from tests.support import online, served, vllm_script
from tests.support.ranks import ROOT, free_port
from tests.support.runs import logged, read_log, write_jsonl
from tools.vllm_on_cpu.server import LAUNCH, VARIABLES, serving

ENVIRONMENT = os.environ.get("ESPALIER_VLLM_ENV")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ENVIRONMENT, reason="ESPALIER_VLLM_ENV is not set")]


@contextmanager
def real(folder, **flags):
    with serving(Path(ENVIRONMENT).expanduser(), str(folder), vllm_script.as_flags(flags)) as url:
        yield url


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its generation config has penalties."""
    folder = tmp_path_factory.mktemp("models")
    vllm_script.write_models(folder)
    return str(folder / "first")


@pytest.fixture
def trainer(make, model):
    def build(url, options=None, rollout=None, **engine):
        settings = served.options(url, rollout, **engine) | {"model.name_or_path": model}
        return make("grpo", online.prompts(6), settings | (options or {}))

    return build


class TestDefaultFlags:
    @pytest.fixture(scope="class")
    def url(self, model):
        with real(model) as url:
            yield url

    @pytest.mark.parametrize(
        "sampling",
        [
            {},
            {"temperature": 0.7},
            {"temperature": 0.05},
            {"temperature": 2.0},
            {"top_p": 0.5},
            {"top_k": 5},
            {"temperature": 0.6, "top_p": 0.9, "top_k": 20},
            {"max_new_tokens": 400},
        ],
        ids=str,
    )
    def test_the_gradient_is_that_of_the_same_tokens_sampled_here(self, sampling, trainer, url, model):
        def scattered(completion_ids, **columns):
            return [float(sum(ids) % 7) for ids in completion_ids]

        run = trainer(url, {"train.max_iters": 1, "train.rewards": [scattered]}, sampling)
        error = served.gradient_error(run, model, sampling.get("temperature", 1.0))
        assert error < 0.1

    def test_another_model_is_refused(self, trainer, url, model):
        with pytest.raises(ConfigError, match=r"rope_parameters is .*10000\.0.* there and .*2\.0.* here"):
            trainer(url, {"model.name_or_path": str(Path(model).with_name("other_rope"))}).train()

    def test_a_difference_that_no_compared_setting_shows_stops_the_run(self, trainer, url, saved):
        windowed = saved("mistral", sliding_window=3, **vllm_script.MODEL)
        with pytest.raises(TrainingError, match="max_logp_difference"):
            trainer(url, {"model.name_or_path": windowed}).train()


class TestExactServerThatTakesAdapters:
    @pytest.fixture(scope="class")
    def url(self, model):
        with real(model, **vllm_script.SERVERS["flags"]) as url:
            yield url

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"model.lora": {"r": 2}},
            {"model.lora": {"r": 3, "use_rslora": True, "target_modules": ["k_proj", "up_proj"]}},
            {"model.lora": {"r": 2, "use_dora": True}},
            {"model.lora": {"r": 2}, "model.quantization": "nf4"},
        ],
        ids=str,
    )
    def test_each_step_samples_with_the_present_weights(self, options, trainer, url):
        (run := trainer(url, options, {"temperature": 0.7})).train()
        assert min(logged(run, "grad_norm")[:2]) > 0
        assert max(logged(run, "engine_logp_difference")) < 1e-4

    def test_processed_numbers_are_refused_with_top_p(self, trainer, url):
        with pytest.raises(ConfigError, match="without --logprobs-mode"):
            trainer(url, rollout={"top_p": 0.9}).train()


class TestExactServerThatTakesPatches:
    @pytest.fixture(scope="class")
    def url(self, model):
        with real(model, dtype="float32", **served.PATCHED) as url:
            yield url

    @pytest.mark.parametrize("options", [{}, {"model.lora": {"r": 2}, "model.quantization": "nf4"}], ids=str)
    def test_patches_bring_the_present_weights_also_after_a_kill(self, options, trainer, url, monkeypatch):
        options = options | served.SIX_SAVED_STEPS
        served.assert_patches_survive_kills(lambda: trainer(url, options, retries=0), url, monkeypatch)


def run_beside_vllm(*arguments, launcher=(), cwd=None):
    """Run a module with the Python that has vLLM."""
    command = [Path(ENVIRONMENT).expanduser() / "bin/python", *launcher, LAUNCH, "-m", *arguments]
    variables = os.environ | VARIABLES | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=variables, cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout + done.stderr


def test_the_real_library_passes_the_tests_of_its_stand_in():
    assert " passed" in run_beside_vllm("pytest", "-q", "tests/rl/test_vllm_in_process.py", cwd=ROOT)


@pytest.mark.parametrize("strategy", ["DistributedDataParallel", "FullyShardedDataParallel"])
def test_two_ranks_with_an_engine_each_give_one_processes_run(strategy, model):
    cfg = Config({"device": "cpu", "dataset": {"train": write_jsonl("rows.jsonl", online.prompts(6))}})
    cfg.merge_from_dict(served.options(None) | {"model.name_or_path": model})
    cfg.merge_from_dict({"train.type": "grpo-trainer", "train.precision": "fp32", "train.optimizer.eps": 1e-3})
    Path("job.json").write_text(json.dumps(cfg.to_dict()))
    run_beside_vllm("framework", "train", "job.json", "train.work_dir=single")
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    launcher = *torchrun, f"--master-port={free_port()}"
    output = run_beside_vllm("framework", "train", "job.json", f"parallel.type={strategy}", launcher=launcher)
    assert "Traceback" not in output
    for step in (1, 2, 3):
        ours, singles = ([line["completion_ids"] for line in online.rollouts(one, step)] for one in ("run", "single"))
        assert ours == singles
    assert max(line["engine_logp_difference"] for line in read_log("run")) < 1e-4


def test_the_advice_for_a_changed_model_works(trainer, saved):
    tied = saved("qwen3", **vllm_script.MODEL)
    lora = {"r": 2, "target_modules": ["q_proj", "lm_head"]}
    options = {"model.name_or_path": tied, "model.lora": lora}
    with real(tied) as url, pytest.raises(ConfigError, match=r"vllm serve .*run/model_to_serve"):
        trainer(url, options).train()
    with real(Path("run/model_to_serve").resolve(), dtype="float32") as url:
        (run := trainer(url, options)).train()
    assert max(logged(run, "engine_logp_difference")) < 1e-4
