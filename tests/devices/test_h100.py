"""Trains and infers on a simulated H100."""

import pytest

from tests.devices import cases, comparison

CARD = "h100"
VARIANTS = [
    "sft-offloaded",
    "dpo-lora",
    "dpo-compiled",
    "dpo-reference",
    "grpo-lora-kl",
    "grpo-reward-model",
    "distill-top-k",
    "embedding-two-passes",
    "experts",
    "sinks",
    "recurrent",
    "images",
    "images-grpo",
]


@pytest.mark.slow_except("dpo")
@pytest.mark.parametrize("name", [*cases.DEFAULTS, *VARIANTS])
def test_a_run_gives_the_cpus_numbers(name, worker, models):
    comparison.check_training(worker, models, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["grpo"])
def test_a_resumed_run_ends_on_the_same_bits(name, worker, models):
    comparison.check_resuming(worker, models, name)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["chat", "reward"])
def test_a_pipeline_gives_the_cpus_results(task, worker, models):
    comparison.check_pipeline(worker, models, task)
