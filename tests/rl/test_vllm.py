"""Sampling on a server, which here is a stand-in on loopback that runs plain transformers."""

import time

import pytest
import torch

from framework.core.errors import TrainingError
from tests.support import online, oracle
from tests.support.runs import first_step, logged


@pytest.fixture
def server():
    with online.VllmServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def trainer(make, server):
    def build(options=None, **engine):
        rollout = online.ROLLOUT | {"engine": {"type": "vllm", "url": server.url, **engine}}
        settings = {"train.rewards": online.REWARD, "train.rollout": rollout, "train.dataloader.global_batch_size": 2}
        optimizer = {"train.optimizer": {"lr": 0.05, "options": {"grad_clip": None}}, "train.work_dir": "run"}
        return make("grpo", online.prompts(6), settings | optimizer | (options or {}))

    return build


@pytest.mark.slow_except("options0")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model.lora": {"r": 2}, "train.export.merge_lora": False},
        pytest.param({"model.lora": {"r": 2}, "model.quantization": "nf4"}, marks=pytest.mark.slow),
    ],
)
def test_each_step_samples_with_the_present_weights(options, trainer, server):
    (run := trainer(options)).train()
    assert len(server.models) == 3
    assert (
        not server.models[0]
        .model.layers[0]
        .mlp.up_proj.weight.equal(server.models[2].model.layers[0].mlp.up_proj.weight)
    )
    assert max(logged(run, "engine_logp_difference")) < 1e-4
    assert server.routes[:4] == ["/reset_prefix_cache", "/collective_rpc", "/reset_prefix_cache", "/v1/completions"]
    assert not (run.folder.path / "rollout_weights").exists()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sequence_mask", "token_truncate"])
def test_the_engines_error_is_corrected(mode, trainer, server, saved):
    server.skew = 1.3
    _, gradients = first_step(trainer({"train.max_iters": 1}, importance_sampling=mode, importance_sampling_cap=1.1))
    model, terms, ratios = oracle.load(saved()), [], []
    for line in online.rollouts("run"):
        ours, theirs = (online.token_logps(model, line["prompt_ids"], line["completion_ids"], t) for t in (1, 1.3))
        difference = (ours - theirs).detach()
        ratios.append(difference.exp() if mode == "token_truncate" else difference.sum(0, keepdim=True).exp())
        weight = ratios[-1].clamp(max=1.1) if mode == "token_truncate" else ratios[-1] * (ratios[-1] <= 1.1)
        terms.append(-line["advantage"] * weight * ours)
    assert torch.cat(ratios).min() < 1.1 < torch.cat(ratios).max()
    oracle.assert_tensors_match(gradients, oracle.gradients(torch.cat(terms).mean(), model))


def test_a_busy_server_is_asked_again(trainer, server):
    server.fault = lambda route: (503, None) if len(server.routes) in (2, 6) else None
    trainer({"train.max_iters": 1}).train()
    assert (server.routes.count("/v1/completions"), len(online.rollouts("run"))) == (9, 8)


@pytest.mark.slow
def test_a_server_that_hangs_loses_no_step(trainer, server):
    server.fault = lambda route: time.sleep(1.2) if server.routes.count("/collective_rpc") == 2 else None
    with pytest.raises(TrainingError, match="did not answer /collective_rpc"):
        trainer(timeout=1, retries=0).train()
    server.fault = lambda route: None
    (resumed := trainer()).train()
    assert logged(resumed, "first_step", "start") == [1, 2]


def test_a_server_that_takes_no_weights_is_named_before_they_load(trainer, server, no_weights):
    server.fault = lambda route: (404, None)
    with pytest.raises(TrainingError, match="VLLM_SERVER_DEV_MODE=1"):
        trainer().train()
