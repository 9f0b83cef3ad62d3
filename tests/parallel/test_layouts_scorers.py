"""Distillation, reward models, rerankers and classifiers give the single process's run."""

import pytest

from tests.parallel.jobs import assert_same_run, cases

pytestmark = pytest.mark.slow
CASES = [
    *cases(["distill"], ["fsdp", "zero3_bare", "sp", "cp"], further=["ddp", "pp"]),
    *cases(["distill_top_k"], ["tp", "pp"]),
    *cases(["reward"], ["ddp", "sp", "cp"], further=["fsdp", "pp"]),
    *cases(["reward_lora"], ["fsdp", "pp"], further=["zero3_bare", "tp"]),
    *cases(["cross_encoder"], ["zero3_bare"], further=["ddp", "fsdp"]),
    *cases(["classes"], ["fsdp", "zero2"]),
    *cases(["classes_lora"], ["ddp", "tp"], further=["pp"]),
    *cases(["yes_no"], ["zero2", "tp"]),
]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)
