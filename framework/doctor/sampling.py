"""The check of sampling: the paged cache, and on CUDA its graphs, against plain transformers on the CPU."""

import copy
import time
from pathlib import Path

import numpy as np
import torch

from framework.core import BaseModel
from framework.core.runtime.device import Runtime
from framework.doctor.check import Measurement
from framework.doctor.reference import load_plain_model
from framework.doctor.samples import write_model
from framework.doctor.training import TOLERANCES, temporary_folder
from framework.generation.drawing import Sampling
from framework.generation.feed import Request, Sample
from framework.generation.graph_decoding import graph_obstacle
from framework.generation.sampler import TokenSampler
from framework.generation.tree_decoder import TreeDecoder
from framework.models import pack_language_model

# At a low temperature the entropy depends strongly on the logits.
_SAMPLING = Sampling(temperature=0.1, top_p=0.95)
_PROMPT_LENGTHS = 5, 40, 70
_LIMITS = 20, 35, 50
_MAX_TOKENS = 512


def measure_sampling(runtime: Runtime) -> Measurement:
    """Sample from a tiny model, and compare each sample's entropy with the reference's for the same tokens."""
    with temporary_folder() as name:
        write_model("dense", Path(name))
        plain = load_plain_model("sft", Path(name), None)
    packed = pack_language_model(copy.deepcopy(plain).to(runtime.device), runtime, _MAX_TOKENS)
    sampler = TokenSampler(packed, stop_tokens=())
    prompts = [np.arange(length, 2 * length, dtype=np.int32) for length in _PROMPT_LENGTHS]
    requests = [Request(prompt, limit, (len(prompt), limit)) for prompt in prompts for limit in _LIMITS]
    start = time.perf_counter()
    samples = sampler(requests, _SAMPLING, _MAX_TOKENS)
    speed = sum(len(sample.tokens) for sample in samples) / (time.perf_counter() - start)
    errors = {
        f"the entropy of sample {index}": abs(sample.entropy / _entropy(plain, request, sample) - 1)
        for index, (request, sample) in enumerate(zip(requests, samples, strict=True))
    }
    problems = [] if sampler.decoder is TreeDecoder else ["the paged cache failed its start-up check"]
    if obstacle := graph_obstacle(packed):
        problems.append(f"no CUDA graph was used: {obstacle}")
    path = "CUDA graphs" if runtime.device.type == "cuda" and not problems else "eager"
    return Measurement(path, errors, TOLERANCES[runtime.precision], speed, problems)


@torch.no_grad()
def _entropy(model: BaseModel, request: Request, sample: Sample) -> float:
    ids = torch.tensor([[*request.prompt.tolist(), *sample.tokens[:-1]]])
    logits = model(input_ids=ids, use_cache=False).logits[0, len(request.prompt) - 1 :]
    return float(torch.special.entr((logits / _SAMPLING.temperature).softmax(-1)).sum())
