"""KTO, embeddings, LoRA and a separate reference model give the single process's run."""

import pytest

from tests.parallel.jobs import assert_exports_again, assert_same_run, cases

pytestmark = pytest.mark.slow
CASES = [
    *cases(["kto"], ["ddp", "zero3", "pp"], further=["fsdp", "cp"]),
    *cases(["embedding"], ["fsdp", "zero2", "pp", "cp"], further=["ddp", "zero3", "tp"]),
    *cases(["lora"], ["fsdp", "zero3", "tp"], further=["pp", "cp"]),
    *cases(["ref_model"], ["zero3", "pp"], further=["fsdp"]),
    *["one_pass-ddp", "one_pass-cp", "encoder-fsdp"],
    *["unmerged-fsdp", "unmerged-pp"],
    *["weighted-fsdp", "weighted-cp", "weighted_kto-pp"],
]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)


@pytest.mark.parametrize("case", ["lora-tp", "embedding-pp"])
def test_one_process_exports_a_checkpoint_of_any_layout(run, espalier):
    assert_exports_again(run, espalier)
