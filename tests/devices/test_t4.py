"""Trains and infers on a simulated T4, which has neither bf16 nor flash attention."""

import pytest

from tests.devices import cases, comparison

CARD = "t4"
VARIANTS = [
    "sft-lora",
    "sft-recomputed",
    "sft-int8",
    "dpo-nf4",
    "orpo",
    "grpo-lora-kl",
    "distill-on-policy",
    "reranker-yes-or-no",
    "embedding-classes",
    "qwen-experts",
    "windows",
    "recurrent-grpo",
    "gpt2-lora",
]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*cases.DEFAULTS, *VARIANTS])
def test_a_run_gives_the_cpus_numbers(name, worker, models):
    comparison.check_training(worker, models, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dpo", "embedding-dropout"])
def test_a_resumed_run_ends_on_the_same_bits(name, worker, models):
    comparison.check_resuming(worker, models, name)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["chat", "sentence-embedding"])
def test_a_pipeline_gives_the_cpus_results(task, worker, models):
    comparison.check_pipeline(worker, models, task)
