"""Trains and infers on a simulated Ascend 910B, where every operation must be one that torch-npu has a kernel for."""

import pytest

from tests.devices import cases, comparison

CARD = "910b"
VARIANTS = [
    "sft-lora",
    "sft-muon",
    "sft-8-bit-adamw",
    "sft-int8",
    "dpo-nf4",
    "dpo-mixed",
    "orpo",
    "simpo",
    "grpo-lora-kl",
    "distill-top-k",
    "distill-on-policy",
    "reranker-listwise",
    "reranker-yes-or-no",
    "embedding-two-passes",
    "embedding-classes",
    "embedding-cosent",
    "embedding-online",
    "experts",
    "experts-lora",
    "windows",
    "recurrent",
    "padded",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*cases.DEFAULTS, *VARIANTS])
def test_a_run_gives_the_cpus_numbers(name, worker, models):
    comparison.check_training(worker, models, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["embedding-dropout"])
def test_a_resumed_run_ends_on_the_same_bits(name, worker, models):
    comparison.check_resuming(worker, models, name)


@pytest.mark.slow
@pytest.mark.parametrize("task", list(comparison.PIPELINES))
def test_a_pipeline_gives_the_cpus_results(task, worker, models):
    comparison.check_pipeline(worker, models, task)
