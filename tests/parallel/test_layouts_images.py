"""Rows with images give the same run on any layout, also when a rank has no image."""

import pytest

from tests.parallel.jobs import assert_same_run, cases

pytestmark = pytest.mark.slow
CASES = [
    *cases(["images"], ["ddp", "fsdp", "zero3_bare"]),
    *cases(["towers"], ["ddp", "fsdp", "zero2", "zero3_bare"]),
    *cases(["towers_lora"], ["ddp", "fsdp", "zero2", "zero3_bare"]),
    *cases(["projector"], ["ddp", "fsdp", "zero3_bare"]),
    *cases([f"{family}.towers" for family in ("qwen3_5", "gemma4_bidirectional", "mistral3")], ["zero3_bare"]),
    "qwen3_5_moe.towers-fsdp",
]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)
