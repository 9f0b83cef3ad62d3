"""Rows with images give the same run on any layout, also when a rank has no image."""

import pytest

from tests.parallel.jobs import assert_same_run, cases

pytestmark = pytest.mark.slow
CASES = [
    *cases(["images"], ["fsdp"], further=["ddp", "zero3_bare"]),
    *cases(["towers"], ["ddp", "fsdp", "zero3_bare"], further=["zero2"]),
    *cases(["towers_lora"], ["zero2", "zero3_bare"], further=["ddp", "fsdp"]),
    *cases(["projector"], ["fsdp"], further=["ddp", "zero3_bare"]),
    "gemma4_bidirectional.towers-zero3_bare",
    *cases(["qwen3_5.towers", "mistral3.towers", "qwen3_5_moe.towers"], [], further=["zero3_bare"]),
]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)
