"""vLLM in the training process. It is a stand-in here, and `test_real_vllm.py` runs this file with the real one."""

import gc
import os
import random
import shutil
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from framework import ENVIRONMENTS
from framework.config import InProcessVllm
from framework.core.errors import ConfigError, TrainingError
from framework.core.runtime import distributed
from framework.hooks import Hook
from framework.memory.plan import GIB
from framework.models import ModelSource
from framework.rl.in_process.engine import InProcessEngine
from framework.rl.in_process.memory import VllmMemory
from framework.rl.policy_weights import PolicyWeights
from tests.support import online, served, tiny, vllm_library, vllm_script
from tests.support.runs import KillBefore, Killed, logged, user, weights

IS_REAL = "vllm" in sys.modules  # `tools/vllm_on_cpu/launch.py` has imported it.
ONLY_REAL = pytest.mark.skipif(not IS_REAL, reason="it shows little with the stand-in")
ONE_STEP = {"train.max_iters": 1}
LORA = {"model.lora": {"r": 2}}


def scattered(completion_ids, **columns):
    return [float(sum(ids) % 7) for ids in completion_ids]


@pytest.fixture(autouse=True)
def vllm(monkeypatch):
    if not IS_REAL:
        vllm_library.install(monkeypatch)
    before = dict(os.environ)
    yield sys.modules["vllm"]
    for name in os.environ.keys() - before.keys():
        del os.environ[name]


@pytest.fixture
def trainer(make, saved):
    def build(options=None, rollout=None, family="llama", rows=None, **engine):
        own = {"model.name_or_path": saved(family, **vllm_script.MODEL), "train.rewards": [scattered]}
        settings = served.options(None, rollout, **engine) | own | {"train.export": False, "train.max_iters": 2}
        return make("grpo", rows or online.prompts(6), settings | (options or {}))

    return build


# The gradient and the weights


@pytest.mark.slow_except("*top_p*")
@pytest.mark.parametrize(
    ("dtype", "sampling", "bound"),
    [("bf16", {"temperature": 0.7, "top_p": 0.5}, 0.1), ("auto", {"temperature": 1.8, "top_k": 9}, 1e-4)],
    ids=str,
)
def test_the_gradient_is_that_of_the_same_tokens_sampled_here(dtype, sampling, bound, trainer, saved):
    run = trainer(ONE_STEP, sampling, dtype=dtype)
    error = served.gradient_error(run, saved(**vllm_script.MODEL), sampling["temperature"])
    print(f"the gradient's relative error is {error:.2g}")
    assert error < bound


@pytest.mark.slow
def test_the_sampling_settings_arrive(trainer):
    trainer(ONE_STEP | {"train.rollout.patience": None}, {"top_k": 1}).train()
    assert len({tuple(line["completion_ids"]) for line in online.rollouts("run")[:4]}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("qwen3", {}, id="tied"),
        pytest.param("qwen3", {"model.lora": {"r": 2, "target_modules": ["q_proj", "lm_head"]}}, id="untied-by-lora"),
        pytest.param("qwen3", LORA | {"model.new_tokens": ["<new>"]}, id="new-tokens", marks=ONLY_REAL),
        pytest.param("llama", {"model.lora": {"r": 2, "use_dora": True, "modules_to_save": ["norm"]}}, id="dora"),
        pytest.param("llama", LORA | {"model.quantization": "nf4"}, id="nf4", marks=ONLY_REAL),
        pytest.param("mixtral", {}, id="experts", marks=ONLY_REAL),
        pytest.param(
            "mixtral",
            {"model.lora": {"r": 2, "target_parameters": ["gate_up_proj", "down_proj"]}, "model.quantization": "nf4"},
            id="adapted-nf4-experts",
        ),
        pytest.param("llama", {"train.rollout.lag": 1, "train.max_iters": 3}, id="lag", marks=ONLY_REAL),
    ],
)
def test_each_step_samples_with_the_present_weights(family, options, trainer):
    """Both steps have the same prompts, which fill a block of the prefix cache."""
    rows = [{"prompt": [user(f"{'x' * 130} {number}?")]} for number in range(2)]
    (run := trainer(options, family=family, rows=rows)).train()
    assert logged(run, "grad_norm")[0] > 0
    assert max(logged(run, "engine_logp_difference")) < 1e-4
    assert not Path("run/rollout_weights").exists()


@pytest.mark.slow
def test_weights_that_do_not_arrive_stop_the_run_and_lose_no_step(trainer, monkeypatch):
    first = []
    load = InProcessEngine.load

    def load_the_first_again(self, tensors):
        first.extend([] if first else [(name, tensor.clone()) for name, tensor in tensors])
        load(self, first)

    with monkeypatch.context() as patch:
        patch.setattr(InProcessEngine, "load", load_the_first_again)
        with pytest.raises(TrainingError, match=r"above max_logp_difference.*engine\.dtype"):
            trainer().train()
    (resumed := trainer(max_num_seqs=4)).train()
    assert logged(resumed, "first_step", "start") == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"train.precision": "bf16"}, LORA], ids=["dithered", "lora"])
def test_half_precision_weights_keep_small_updates_as_an_export_does(options, trainer, saved, tmp_path):
    tiny.model(**vllm_script.MODEL).bfloat16().save_pretrained(tmp_path / "half")
    tiny.tokenizer().save_pretrained(tmp_path / "half")
    sent = {}

    class Keep(Hook):
        def after_train_iter(self, trainer):
            sent.update((name, tensor.clone()) for name, tensor in PolicyWeights(trainer.engine, torch.bfloat16))

    small = {"model.name_or_path": str(tmp_path / "half"), "train.optimizer.lr": 1e-5, "train.rollout.engine": "local"}
    run = trainer(ONE_STEP | small | {"train.export": {"merge_lora": True}} | options)
    run.register_hook(Keep())
    run.train()
    exported = load_file(run.folder.output / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight"
    assert not exported[name].equal(load_file(tmp_path / "half/model.safetensors")[name])
    torch.testing.assert_close(sent, exported, rtol=0, atol=0)


# Episodes, and the trainer's process


@pytest.mark.slow
def test_a_resumed_run_is_the_same_though_vllm_starts_in_another_step(trainer):
    def drawn(completion_ids, **columns):
        return [random.random() + np.random.random() + float(torch.rand(())) for _ in completion_ids]

    options = {"train.rewards": [drawn], "train.checkpoint.period": {"by_epoch": False, "interval": 1}}
    (whole := trainer(options | {"train.work_dir": "whole"})).train()
    (killed := trainer(options)).register_hook(KillBefore(2))
    with pytest.raises(Killed):
        killed.train()
    (resumed := trainer(options)).train()
    assert online.rollouts("run", 2) == online.rollouts("whole", 2)
    assert len({tuple(line["completion_ids"]) for line in online.rollouts("run", 2)}) == 8
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), rtol=0, atol=0)


@pytest.mark.slow
def test_an_episode_of_several_turns_is_served(trainer, monkeypatch):
    @ENVIRONMENTS.register_module(module_name="echo")
    class Echo:
        def reset(self, **row):
            self.replies = []

        def step(self, message):
            self.replies.append(message)
            return "Again." if len(self.replies) < 3 else None

    # A random model seldom ends a turn.
    monkeypatch.setattr(ModelSource, "stop_tokens", lambda source, encoder: [*encoder.stop_tokens, *range(5, 100)])
    (run := trainer(ONE_STEP, {"environment": "echo", "max_new_tokens": 120, "max_reset_tokens": 0})).train()
    assert {len(line["turns"]) for line in online.rollouts("run")} == {3}
    assert logged(run, "engine_logp_difference")[0] < 1e-4


def _process_settings():
    variables = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return variables, generators, torch.set_num_threads, torch.get_num_threads(), torch.get_float32_matmul_precision()


def test_vllm_leaves_the_process_and_its_groups_as_they_were(trainer, monkeypatch):
    run = trainer()
    describe = partial(shutil.copytree, run.cfg.model.name_or_path, dirs_exist_ok=True)
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    had_group = dist.is_initialized()
    distributed.join(even_alone=True)
    torch.set_float32_matmul_precision("medium")
    try:
        before = _process_settings()
        engine = InProcessEngine(describe, run.cfg.train.rollout.engine, run.engine.runtime, 64, 2**24, False)
        assert _process_settings() == before
        engine.close()
        del engine
        gc.collect()
        assert dist.is_initialized()
    finally:
        torch.set_float32_matmul_precision("highest")
        if dist.is_initialized() and not had_group:
            distributed.leave()


def test_vllm_sleeps_while_the_step_trains_and_ends_with_the_run(trainer, vllm, monkeypatch):
    started = []
    start = vllm.LLM
    monkeypatch.setattr(vllm, "LLM", lambda *given, **named: started.append(start(*given, **named)) or started[-1])
    is_asleep = []

    class Watch(Hook):
        def before_run(self, trainer):
            trainer.optimizer.register_step_pre_hook(lambda *_: is_asleep.append(started[0].llm_engine.is_sleeping()))

    had_group = dist.is_initialized()
    (run := trainer()).register_hook(Watch())
    run.train()
    assert (len(started), is_asleep, dist.is_initialized()) == (1, [True, True], had_group)


# Memory


def test_awake_it_takes_what_the_plan_leaves_for_activations():
    memory = VllmMemory(awake=17 * GIB, least_cache=GIB, fixed_cache=None, resident=2 * GIB)

    def budget(fixed):
        return SimpleNamespace(free=77 * GIB, footprint=SimpleNamespace(fixed=fixed * GIB))

    assert memory.cache_within(budget(20)) == 30 * GIB
    with pytest.raises(ConfigError, match=r"needs 18\.3 GiB.*leaves 18\.0 GiB.*FSDP"):
        memory.cache_within(budget(59))


def test_the_plan_leaves_it_what_sleep_does_not_free(trainer, monkeypatch):
    monkeypatch.setattr("framework.core.runtime.device.free_host_memory", lambda: 8 * GIB)
    run = trainer(kv_cache_memory_bytes=GIB)
    memory = VllmMemory.of(run.engine.setup, InProcessVllm("vllm"), 488)
    assert memory.least_cache == 1000 * 2 * 2 * 2 * 32 * 4  # Tokens, keys and values, layers, heads, width and bytes.
    assert 6.9 * GIB < run.engine.budget.free < 7 * GIB


# What is refused


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"timeout": 5}, "engine.timeout: it is for a server"),
        ({"url": "http://127.0.0.1:1"}, "engine.enforce_eager: it is for vLLM in the training processes"),
        ({"quantization": "fp8"}, "engine.quantization"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(engine, message, trainer):
    with pytest.raises(ConfigError, match=message):
        trainer({f"train.rollout.engine.{key}": value for key, value in engine.items()})


def test_what_cannot_work_is_refused_before_weights_load(trainer, vllm, monkeypatch, no_weights):
    with pytest.raises(ConfigError, match=r"temperature: vLLM samples at 0\.01 to 2"):
        trainer(rollout={"temperature": 0.001}).train()
    monkeypatch.setattr(sys.modules["vllm.platforms"], "current_platform", SimpleNamespace(device_type="cuda"))
    with pytest.raises(ConfigError, match="the run is on cpu"):
        trainer().train()
    monkeypatch.setattr(vllm, "__version__", "0.35.1")
    with pytest.raises(ConfigError, match=r"needs vLLM 0\.36, and 0\.35\.1"):
        trainer().train()
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ConfigError, match=r"url of a server.*pip install"):
        trainer().train()


def test_a_refusal_of_vllms_own_is_passed_on(trainer):
    had_group = dist.is_initialized()
    with pytest.raises(ConfigError, match=r"vLLM has not started.*attention backend"):
        trainer(attention_config={"backend": "ABSENT"}).train()
    assert dist.is_initialized() == had_group
