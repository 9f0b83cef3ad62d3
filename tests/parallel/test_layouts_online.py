"""Online training draws the same samples, and makes the same updates, on any layout."""

import pytest

from tests.parallel.jobs import assert_same_run, cases

pytestmark = pytest.mark.slow
CASES = [
    *cases(["grpo"], ["ddp", "fsdp", "zero3_bare", "pp", "cp"], further=["zero2", "sp"]),
    *cases(["grpo_lora"], ["zero3", "tp"], further=["fsdp", "zero3_bare", "pp"]),
    *cases(["grpo_environment"], ["ddp", "tp"]),
    "grpo_vllm-fsdp",
    *["grpo_hybrid-fsdp", "grpo_idle-ddp", "grpo_idle-pp"],
]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)
