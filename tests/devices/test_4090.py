"""Trains and infers on a simulated RTX 4090."""

import pytest

from tests.devices import cases, comparison

CARD = "4090"
VARIANTS = [
    "sft-nf4",
    "sft-dora",
    "sft-new-tokens",
    "sft-8-bit-adamw",
    "dpo-mixed",
    "kto-lora",
    "grpo-kl",
    "reward-lora",
    "reranker-listwise",
    "embedding-cosent",
    "experts-lora",
    "soft-cap",
    "padded",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*cases.DEFAULTS, *VARIANTS])
def test_a_run_gives_the_cpus_numbers(name, worker, models):
    comparison.check_training(worker, models, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft-lora-dropout"])
def test_a_resumed_run_ends_on_the_same_bits(name, worker, models):
    comparison.check_resuming(worker, models, name)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["text-generation", "text-ranking"])
def test_a_pipeline_gives_the_cpus_results(task, worker, models):
    comparison.check_pipeline(worker, models, task)
