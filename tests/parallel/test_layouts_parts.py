"""New tokens, peft's options, frozen parameters and parameter groups give the single process's run."""

import pytest

from tests.parallel.jobs import assert_same_run, cases

pytestmark = pytest.mark.slow
CASES = [
    *cases(["new_tokens", "dora"], ["fsdp", "zero3_bare"], further=["ddp", "cp"]),
    *cases(["new_tokens_bf16_files"], ["fsdp"]),
    *["new_tokens_full-fsdp", "new_tokens_full-tp", "ranks-tp"],
    *cases(["frozen"], ["ddp", "zero3_bare", "pp"], further=["fsdp", "sp"]),
    *cases(["groups"], ["zero2", "pp"]),
]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)


@pytest.mark.parametrize("case", cases(["muon"], ["ddp"]))
def test_muon_differs_by_the_rounding_of_bf16_only(run, single_run):
    """torch orthogonalizes each update in bf16, whatever the run's precision."""
    assert_same_run(run, single_run, 4 * 2**-7)


@pytest.mark.parametrize("case", cases(["saved_head"], ["tp"]))
def test_tensor_parallelism_refuses_a_head_that_peft_has_wrapped(run):
    assert "no adapter on the embeddings or the head" in run.with_name(f"{run.name}.refused").read_text()
