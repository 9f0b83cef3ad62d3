"""Runs that sample with vLLM, real or not, and the gradient that they should have."""

import pytest
import requests
import torch

from framework.rl.vllm import VllmClient
from tests.support import online, oracle
from tests.support.runs import Killed, first_step, logged

# The real vLLM has only these kernels on the CPU.
IN_PROCESS = {
    "enforce_eager": True,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 512,
    "kernel_config": {"enable_jit_warmup": False},
    "compilation_config": {"custom_ops": ["none"]},
}
PATCHED = {"weight_transfer_config": '{"backend": "sparse_disk"}'}


def options(url, rollout=None, **engine):
    """Without a `url`, vLLM runs in the training process."""
    engine = ({"url": url} if url else IN_PROCESS) | engine
    return {
        "train.rewards": online.REWARD,
        "train.rollout": online.ROLLOUT | (rollout or {}) | {"engine": {"type": "vllm", **engine}},
        "train.dataloader.global_batch_size": 2,
        "train.optimizer": {"lr": 0.05, "options": {"grad_clip": None}},
        "train.work_dir": "run",
    }


SIX_SAVED_STEPS = {
    "train.max_iters": 6,
    "train.checkpoint.period": {"by_epoch": False, "interval": 1},
    "train.export": False,
}


def gradient_error(trainer, folder, temperature):
    """Return how far the first step's gradient is from the plain policy gradient of its tokens, relative to that."""
    _, gradients = first_step(trainer)
    model = oracle.load(folder)
    terms = [
        -line["advantage"] * online.token_logps(model, line["prompt_ids"], line["completion_ids"], temperature)
        for line in online.rollouts(trainer.work_dir)
    ]
    expected = oracle.gradients(torch.cat(terms).mean(), model)
    wanted, found = (torch.cat([one[name].flatten() for name in expected]) for one in (expected, gradients))
    return float((found - wanted).norm() / wanted.norm())


def assert_patches_survive_kills(trainer, url, monkeypatch):
    """`trainer()` builds a run of 6 steps. It is killed in its third, with the server in the middle of an update."""
    end_update = VllmClient.end_update

    def killed_at_the_second(client, label=None):
        if len(ended) == 1:
            raise Killed
        ended.append(label)
        end_update(client, label)

    ended = []
    with monkeypatch.context() as patch:
        patch.setattr(VllmClient, "end_update", killed_at_the_second)
        with pytest.raises(Killed):
            trainer().train()
    (run := trainer()).train()
    assert logged(run, "first_step", "start") == [1, 3]
    assert min(logged(run, "grad_norm")[:3]) > 0
    assert max(logged(run, "engine_logp_difference")) < 1e-4
    # The killed run has sent two patches, and the resumed one three.
    first = int(ended[0].removeprefix("espalier-"))
    assert requests.get(f"{url}/weight_info", timeout=60).json() == {"weight_version": f"espalier-{first + 4}"}
    assert not list(run.folder.path.glob("rollout_*"))
