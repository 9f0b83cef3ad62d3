"""Experts divided over 2 and over 4 of four processes."""

from pathlib import Path

import pytest
import torch

from framework.parallel.experts import Division
from tests.parallel.jobs import assert_exports_again, assert_same_run, job, launch_jobs, on_request, selected
from tests.support.ranks import run_job
from tests.support.runs import read_log
from tests.support.short_runs import last_weights

CASES = [
    *["moe-ep2", "moe-ep4", "moe_lora-ep2", "moe_lora-ep4", "moe-hybrid_ep2"],
    *[
        "router_loss-ep2",
        "idle_experts-ep4",
        "moe_grpo-ep2",
    ],
    *on_request("moe_student-ep4", "gpt_oss-ep2", "sparse_lora-ep2"),
]
REFUSED = {
    "sft-ep2": "this llama model has no experts that can be divided",
    "moe-ep3": "3 does not divide the run's 4 processes",
    "nf4-ep2": "with expert_parallel_size cannot hold weights in nf4",
}


@pytest.fixture(scope="module")
def launch(request, root, tmp_path_factory):
    """Besides the cases, two runs are killed before their third step. The first of them is then resumed."""
    folder = tmp_path_factory.mktemp("experts")
    jobs = {case: job(root, *case.split("-")) for case in selected(request, "case")}
    for name, recipe, kill in (("again", "moe_lora", 3), ("again", "moe_lora", 0), ("half", "moe", 3)):
        step = job(root, recipe, "ep2") | {"work_dir": str(folder / name), "kill_before": kill}
        step["options"]["train.checkpoint.period.by_epoch"] = False
        jobs[f"{name}{kill}"] = step
    return folder, launch_jobs(4, jobs, folder)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_four_processes_give_one_processes_run(run, single_run):
    assert_same_run(run, single_run)
    (start,) = read_log(run, "start")
    assert "with experts divided over" in start["strategy"]
    assert start["local_parameters"] / start["parameters"] == pytest.approx(
        1 / 2 if "hybrid" in run.name else 1 / 4, abs=0.02
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", ["moe_bf16-ep2"])
def test_half_precision_stays_within_its_rounding(run, single_run):
    assert_same_run(run, single_run, tolerance=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["moe_lora-ep2"])
def test_a_kill_changes_no_bit(run, espalier):
    assert len(read_log(run.parent / "again", "start")) == 2
    assert last_weights(run.parent / "again") == last_weights(run)
    assert_exports_again(run, espalier)


@pytest.mark.slow
def test_a_checkpoint_resumes_on_one_process(launch, root, alone):
    half = launch[0] / "half"
    run_job(job(root, "moe"), half)
    assert [(line["world_size"], line["first_step"]) for line in read_log(half, "start")] == [(4, 1), (1, 3)]
    assert_same_run(half, alone("moe"))


@pytest.mark.slow
@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_divided_is_refused(case, run):
    assert REFUSED[case] in Path(f"{run}.refused").read_text()


@pytest.mark.parametrize(("division", "shape"), [(Division(), (4, 3, 2)), (Division(1, 3), (5, 12))])
def test_the_parts_of_a_tensor_join_to_it(division, shape):
    whole = torch.randn(shape)
    assert division.joined(torch.stack([division.part(whole, index, 2) for index in range(2)])).equal(whole)
