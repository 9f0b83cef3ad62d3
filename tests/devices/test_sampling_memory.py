"""Sampling and generating go on in smaller batches when the card's memory runs out, with the same draws."""

import gc
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

import framework
from framework.generation.drawing import Sampling
from framework.generation.feed import Request
from framework.generation.memory_estimate import GenerationMemory
from tests.devices import cases, jobs
from tests.simulator import counters
from tests.simulator.worker import FailedOnCard

pytestmark = pytest.mark.slow
CARD = "4090"
PROMPTS = [np.arange(50 + row, 90 + 2 * row, dtype=np.int32) for row in range(8)]
REQUESTS = [Request(prompt, 12, (row, sample)) for row, prompt in enumerate(PROMPTS) for sample in range(4)]
TEXTS = [f"{row} the plan is very north" for row in range(16)]


def with_less_memory(generate, share, repeats=1, is_noticed=False):
    """Call `generate` freely, and then with a `share` of the memory that it took, which the estimate may notice."""
    generate()  # The first call runs the checks, and leaves buffers behind.
    gc.collect()  # Or what earlier tests have left would be freed under the limit, and make room.
    torch.cuda.reset_peak_memory_stats()
    expected = generate()
    needed = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    blind = {"most_rows": lambda self, prompts, *sizes: prompts, "decoding_room": lambda self, wanted, *sizes: wanted}
    with (
        nullcontext() if is_noticed else mock.patch.multiple(GenerationMemory, **blind),
        counters.memory_limit(int(share * needed)),
        jobs.observing() as observed,
    ):
        results = [generate() for _ in range(repeats)]
    return expected, results, observed.warnings


def sample_in_training(arguments, share, options=None, is_noticed=False):
    # In fp32, the size of a batch changes too little to turn a near tie.
    trainer = jobs.build("grpo", arguments, "run", {"train.precision": "fp32"} | (options or {}))
    trainer.engine.load()
    try:
        return with_less_memory(lambda: trainer.engine.sample(REQUESTS, Sampling()), share, 2, is_noticed)
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


@pytest.fixture
def arguments(models):
    return cases.trainer_arguments(cases.DEFAULTS["grpo"], models)


def test_a_run_draws_the_same_samples_in_smaller_batches_and_keeps_their_size(worker, arguments):
    expected, results, warnings = worker.call(sample_in_training, arguments, 0.4)
    for samples in results:
        assert [one.tokens for one in samples] == [one.tokens for one in expected]
        assert [one.entropy for one in samples] == pytest.approx([one.entropy for one in expected], rel=1e-4)
    assert warnings == [
        "memory ran out while generating 32 sequences at once. Trying again with 16.",
        "memory ran out while generating 16 sequences at once. Trying again with 8.",
    ]


def test_memory_that_is_known_to_be_short_does_not_run_out(worker, arguments):
    expected, results, warnings = worker.call(sample_in_training, arguments, 0.4, None, True)
    assert [one.tokens for one in results[0]] == [one.tokens for one in expected]
    assert warnings == []


def test_a_single_sequence_that_does_not_fit_says_what_to_lower(worker, arguments):
    with pytest.raises(FailedOnCard, match=r"TrainingError: .* single sequence of up to 52 tokens. Lower max_new"):
        worker.call(sample_in_training, arguments, 0.002)


def test_a_sharded_model_does_not_try_again(worker, arguments):
    with pytest.raises(FailedOnCard, match=r"TrainingError: .* 32 sequences .* Lower train.dataloader.max_tokens"):
        worker.call(sample_in_training, arguments, 0.6, {"parallel.type": "FullyShardedDataParallel"})


def generate_in_pipeline(folder, options):
    pipeline = framework.pipeline("text-generation", model=folder, precision="fp32")
    return with_less_memory(lambda: pipeline(TEXTS, max_new_tokens=5, **options), 0.4)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["our sampler", "transformers' generate"])
def test_a_pipeline_gives_the_same_answers_in_smaller_batches(options, worker, models):
    expected, results, warnings = worker.call(generate_in_pipeline, models("llama"), options)
    assert results == [expected]
    assert warnings[0] == "memory ran out while generating 16 sequences at once. Trying again with 8."
