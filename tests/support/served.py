"""Runs that sample with vLLM, real or not, and the gradient that they should have."""

import torch

from tests.support import online, oracle
from tests.support.runs import first_step


# The real vLLM has only these kernels on the CPU.
IN_PROCESS = {
    "enforce_eager": True,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 512,
    "kernel_config": {"enable_jit_warmup": False},
    "compilation_config": {"custom_ops": ["none"]},
}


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
