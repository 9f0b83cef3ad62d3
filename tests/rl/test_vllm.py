"""Sampling on a server, which here is a mock that follows a real vLLM's recorded replies."""

import json
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

from framework.config import VllmEngine
from framework.core.errors import ConfigError, StepNotTaken, TrainingError
from framework.engine import Sampling
from framework.rl.importance import compare
from framework.rl.vllm_info import ServerInfo
from tests.support import online, oracle, served, tiny, vllm_script
from tests.support.runs import first_step, logged, weights
from tests.support.vllm_mock import RECORDED, VllmServer

ONE_STEP = {"train.max_iters": 1, "train.export": False}
EXACT = {"dtype": "float32"}
PROCESSED = {"logprobs_mode": "processed_logprobs"}


@pytest.fixture
def serve(saved):
    with ExitStack() as stack:
        yield lambda folder=None, **flags: stack.enter_context(VllmServer(folder or saved(), **flags))


@pytest.fixture
def trainer(make):
    def build(server, options=None, rollout=None, **engine):
        return make("grpo", online.prompts(6), served.options(server.url, rollout, **engine) | (options or {}))

    return build


# The mock


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tolerance"), [("default", 0.05), ("flags", 1e-3)])  # The first is in bf16.
def test_the_mock_replies_as_the_real_server_did(name, tolerance, serve, tmp_path):
    vllm_script.write_models(tmp_path)
    server = serve(tmp_path / "first", **vllm_script.SERVERS[name])
    assert ServerInfo.parse(server.info).max_length == ServerInfo.parse(RECORDED[name]["server_info"]).max_length
    expected = json.loads(json.dumps(RECORDED[name]["replies"]))
    for request, reply in vllm_script.replies(server.url, tmp_path, name).items():
        real = expected[request]
        assert reply["status"] == real["status"], request
        if "choices" in real["body"]:
            logprobs = real["body"]["choices"][0]["logprobs"]
            logprobs["token_logprobs"] = pytest.approx(logprobs["token_logprobs"], abs=tolerance)
        assert reply["status"] != 200 or reply["body"] == real["body"], request


def test_the_real_servers_settings_are_read():
    default, flags = (ServerInfo.parse(RECORDED[name]["server_info"]) for name in ("default", "flags"))
    assert (default.logprob_temperature(Sampling(0.7)), default.dtype, default.max_adapter_rank) == (1, "bf16", 0)
    assert (flags.logprob_temperature(Sampling(0.7)), flags.dtype, flags.max_adapter_rank) == (0.7, "fp32", 16)


# The gradient


@pytest.mark.slow_except("*top_p*")
@pytest.mark.parametrize(
    ("flags", "sampling", "bound"),
    [
        ({}, {"temperature": 0.7, "top_p": 0.5}, 0.1),
        (EXACT, {"temperature": 1.8, "top_k": 9}, 1e-4),
        (EXACT | PROCESSED, {"temperature": 0.7}, 1e-4),
    ],
    ids=str,
)
def test_the_gradient_is_that_of_the_same_tokens_sampled_here(flags, sampling, bound, trainer, serve, saved):
    run = trainer(serve(**flags), ONE_STEP, sampling)
    assert served.gradient_error(run, saved(), sampling.get("temperature", 1.0)) < bound


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "cap"), [("sequence_mask", 1.15), ("token_truncate", 1.05)])
def test_the_engines_error_is_corrected(mode, cap, trainer, serve, saved):
    server = serve(**EXACT)
    server.skew = 1.05
    _, gradients = first_step(trainer(server, ONE_STEP, importance_sampling=mode, importance_sampling_cap=cap))
    model, terms, ratios = oracle.load(saved()), [], []
    for line in online.rollouts("run"):
        ours, theirs = (online.token_logps(model, line["prompt_ids"], line["completion_ids"], t) for t in (1, 1.05))
        difference = (ours - theirs).detach()
        ratios.append(difference.exp() if mode == "token_truncate" else difference.sum(0, keepdim=True).exp())
        weight = ratios[-1].clamp(max=cap) if mode == "token_truncate" else ratios[-1] * (ratios[-1] <= cap)
        terms.append(-line["advantage"] * weight * ours)
    assert torch.cat(ratios).min() < cap < torch.cat(ratios).max()
    oracle.assert_tensors_match(gradients, oracle.gradients(torch.cat(terms).mean(), model))


def test_rounding_over_long_completions_leaves_the_default_weights_near_one_and_stops_sequence_weights():
    log_ratios = list(np.random.default_rng(0).normal(-(0.04**2) / 2, 0.04, (32, 8000)))
    weights = np.concatenate(compare(log_ratios, VllmEngine("vllm", "")).weights)
    assert np.sqrt(np.mean((weights - 1) ** 2)) < 0.05
    for mode in ("sequence_mask", "sequence_truncate"):
        with pytest.raises(StepNotTaken, match="Set it to token_truncate"):
            compare(log_ratios, VllmEngine("vllm", "", importance_sampling=mode))


@pytest.mark.slow
def test_the_models_saved_sampling_settings_change_no_sample(trainer, serve, saved):
    shutil.copytree(saved(), "opinionated")
    settings = {"presence_penalty": -2.0, "frequency_penalty": -2.0, "top_k": 2, "eos_token_id": list(range(100))}
    Path("opinionated/generation_config.json").write_text(json.dumps(settings))
    for name, folder in (("plain", saved()), ("other", "opinionated")):
        trainer(serve(folder), ONE_STEP | {"train.work_dir": name}).train()
    assert online.rollouts("plain") == online.rollouts("other")


# The weights


@pytest.mark.slow_except("full")
@pytest.mark.parametrize(
    ("options", "enable_lora", "whole_models"),
    [
        pytest.param({}, True, 3, id="full"),
        pytest.param({"model.lora": {"r": 2}, "train.export.merge_lora": False}, False, 3, id="merged"),
        pytest.param({"model.lora": {"r": 2}, "model.quantization": "nf4"}, False, 3, id="merged-nf4"),
        pytest.param({"model.lora": {"r": 2, "use_rslora": True}}, True, 1, id="adapter"),
        pytest.param({"model.lora": {"r": 17}}, True, 3, id="high-rank"),
        pytest.param({"model.lora": {"r": 2, "modules_to_save": ["norm"]}}, True, 3, id="whole-modules"),
    ],
)
def test_each_step_samples_with_the_present_weights(options, enable_lora, whole_models, trainer, serve):
    server = serve(enable_lora=enable_lora, **EXACT)
    (run := trainer(server, options)).train()
    assert len(server.models) == whole_models
    assert min(logged(run, "grad_norm")[:2]) > 0
    assert max(logged(run, "engine_logp_difference")) < 1e-4
    steps = "".join(route + " " for route in server.routes).split("/reset_prefix_cache /v1/completions")
    assert len(steps) == 4  # No step samples from the cache of earlier weights.
    assert not (run.folder.path / "rollout_weights").exists()


@pytest.mark.slow
def test_patches_bring_the_present_weights_also_after_a_kill(trainer, serve, monkeypatch):
    server = serve(**EXACT | served.PATCHED)
    served.assert_patches_survive_kills(lambda: trainer(server, served.SIX_SAVED_STEPS), server.url, monkeypatch)
    assert server.routes.count("/collective_rpc") == 2


@pytest.mark.slow
def test_small_patches_give_the_very_weights_that_whole_files_do(trainer, serve, tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path / "half")
    tiny.tokenizer().save_pretrained(tmp_path / "half")
    options = {"model.name_or_path": str(tmp_path / "half"), "train.optimizer.lr": 1e-6, "train.precision": "bf16"}
    whole, patched = serve(tmp_path / "half"), serve(tmp_path / "half", **served.PATCHED)
    for name, server in (("whole", whole), ("patched", patched)):
        trainer(server, options | {"train.work_dir": name, "train.export": False}).train()
    assert not weights(whole.models[0])["lm_head.weight"].equal(weights(whole.models[2])["lm_head.weight"])
    torch.testing.assert_close(weights(patched.models[2]), weights(whole.models[2]), rtol=0, atol=0)
    assert max(patched.transfer.patch_bytes) < (tmp_path / "half/model.safetensors").stat().st_size / 10


def test_no_step_waits_for_the_servers_weights_to_reach_the_disk(trainer, serve, monkeypatch):
    synced = []
    monkeypatch.setattr("framework.core.owned.sync", lambda path: synced.append(path.name))
    server = serve()
    trainer(server, ONE_STEP | {"train.checkpoint": False, "train.export": False}).train()
    assert server.models
    assert synced
    assert "model.safetensors" not in synced


# What is refused


@pytest.mark.parametrize(
    ("flags", "sampling", "message"),
    [
        ({}, {"temperature": 2.5}, "temperature: vLLM samples at 0.01 to 2"),
        ({}, {"temperature": 0.001}, "temperature: vLLM samples at 0.01 to 2"),
        (PROCESSED, {"top_p": 0.9}, "top_p: .* without --logprobs-mode"),
        (PROCESSED, {"top_k": 5}, "top_k: .* without --logprobs-mode"),
        ({"logprobs_mode": "raw_logits"}, {}, "gives raw_logits"),
        ({"quantization": "fp8"}, {}, "without --quantization"),
        ({"load_format": "dummy"}, {}, "without --load-format"),
    ],
)
def test_an_unsuitable_server_is_refused_before_weights_load(flags, sampling, message, trainer, serve, no_weights):
    with pytest.raises(ConfigError, match=message):
        trainer(serve(**flags), rollout=sampling).train()


def test_a_server_that_takes_no_weights_is_named_before_they_load(trainer, serve, no_weights):
    server = serve()
    server.fault = lambda route: (404, None)
    with pytest.raises(TrainingError, match="VLLM_SERVER_DEV_MODE=1"):
        trainer(server).train()


def test_a_short_server_is_refused_with_the_length_that_works(trainer, serve):
    with pytest.raises(ConfigError, match=r"--max-model-len \d+") as caught:
        trainer(serve(max_model_len=20), ONE_STEP).train()
    trainer(serve(max_model_len=int(str(caught.value).split()[-1].rstrip("."))), ONE_STEP).train()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("served_model", "trained_model", "options", "message"),
    [
        (
            {"rope_theta": 1e6},
            {},
            {},
            "rope_parameters is .*1000000.0.* there",
        ),
        ({}, {}, {"model.new_tokens": ["<new>"]}, "vocab_size is 269 there"),
        (
            {"tie_word_embeddings": True},
            {"tie_word_embeddings": True},
            {"model.lora": {"r": 2, "target_modules": ["q_proj", "lm_head"]}},
            "tie_word_embeddings is true there",
        ),
    ],
)
def test_another_model_is_refused_with_one_to_serve(
    served_model, trained_model, options, message, trainer, serve, saved
):
    options = options | {"model.name_or_path": saved(**trained_model), "train.max_iters": 2, "train.export": False}
    server = serve(saved(**served_model))
    with pytest.raises(ConfigError, match=f"{message}.*vllm serve .*run/model_to_serve"):
        trainer(server, options).train()
    assert "/v1/completions" not in server.routes
    (run := trainer(serve(Path("run/model_to_serve").resolve(), **EXACT), options)).train()
    assert max(logged(run, "engine_logp_difference")) < 1e-4


def test_another_model_whose_config_cannot_be_read_here_shows_in_the_first_step(trainer, serve, saved):
    server = serve(saved(rope_theta=2.0), model="someone/model")
    with pytest.raises(TrainingError, match="above max_logp_difference"):
        trainer(server).train()
    assert len(server.models) == 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["token_truncate", "none"])
def test_a_server_that_drifts_away_stops_the_run_and_loses_no_step(mode, trainer, serve):
    server = serve(**EXACT)
    server.fault = lambda route: setattr(server, "skew", 1.5 if len(server.models) == 2 else 1.0)
    with pytest.raises(TrainingError, match="above max_logp_difference"):
        trainer(server, importance_sampling=mode).train()
    (resumed := trainer(server, importance_sampling=mode, max_logp_difference=0.06)).train()
    assert logged(resumed, "first_step", "start") == [1, 2]


def test_a_wrong_server_is_named_even_if_no_reward_differs(trainer, serve):
    server = serve()
    server.skew = 1.5
    with pytest.raises(TrainingError, match="above max_logp_difference"):
        trainer(server, {"train.rewards": [{"type": "regex", "pattern": "never written"}]}).train()


def test_a_folder_that_the_server_cannot_see_is_named(trainer, serve, tmp_path):
    server = serve()
    server.root = str(tmp_path / "elsewhere")
    with pytest.raises(TrainingError, match=r"read \S*run/rollout_weights under that very path"):
        trainer(server, retries=0).train()


def test_a_server_that_cuts_samples_short_stops_the_run(trainer, serve):
    with pytest.raises(TrainingError, match="after 3 of 6 tokens"):
        trainer(serve(override_generation_config={"max_new_tokens": 3})).train()


# Failing requests


def test_a_busy_server_is_asked_again(trainer, serve):
    server = serve()
    server.fault = lambda route: (503, None) if len(server.routes) in (3, 7) else None
    trainer(server, ONE_STEP).train()
    assert (server.routes.count("/v1/completions"), len(online.rollouts("run"))) == (9, 8)


@pytest.mark.slow
def test_a_server_that_hangs_loses_no_step(trainer, serve):
    server = serve()
    server.fault = lambda route: time.sleep(1.2) if server.routes.count("/collective_rpc") == 2 else None
    with pytest.raises(TrainingError, match="did not answer /collective_rpc"):
        trainer(server, timeout=1, retries=0).train()
    server.fault = lambda route: None
    (resumed := trainer(server)).train()
    assert logged(resumed, "first_step", "start") == [1, 2]
