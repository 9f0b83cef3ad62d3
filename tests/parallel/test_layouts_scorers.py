"""Distillation, reward models, rerankers and classifiers give the single process's run."""

import pytest

from tests.parallel.jobs import assert_same_run, cases

pytestmark = pytest.mark.slow
CASES = [
    *cases(["distill"], ["ddp", "fsdp", "zero3_bare", "sp", "pp", "cp"]),
    *cases(["distill_top_k"], ["tp", "pp"]),
    *cases(["reward"], ["ddp", "fsdp", "sp", "pp", "cp"]),
    *cases(["reward_lora"], ["fsdp", "zero3_bare", "tp", "pp"]),
    *cases(["cross_encoder"], ["ddp", "fsdp", "zero3_bare"]),
    *cases(["classes"], ["fsdp", "zero2"]),
    *cases(["classes_lora"], ["ddp", "tp", "pp"]),
    *cases(["yes_no"], ["zero2", "tp"]),
]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)
