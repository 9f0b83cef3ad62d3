"""On every layout, half precision keeps DPO's small updates, and fp16 loses no step to an overflow."""

import json

import pytest

from tests.parallel.jobs import LAYOUTS, launch_jobs, on_request, selected
from tests.precision.support import as_served, save_base, share_of_update
from tests.support.ranks import run_job
from tests.support.runs import pairs, read_log

pytestmark = pytest.mark.slow
KINDS = {"full": {}, "lora": {"model.lora": {}}}
CASES = [
    *(f"full-bf16-{layout}" for layout in ("fsdp", "zero2", "zero3_bare", "pp", *on_request("ddp", "tp"))),
    *(f"lora-bf16-{layout}" for layout in ("fsdp", "zero3_bare", "tp")),
    *(f"full-fp16-{layout}" for layout in ("ddp", "zero3_bare", "pp", *on_request("fsdp", "zero2"))),
]


def job(base, kind, options):
    shared = {
        "device": "cpu",
        "model.name_or_path": base,
        "train": {"type": "dpo-trainer", "dataloader": {"global_batch_size": 2}, "logging": {"tensorboard": False}},
        # With gradients this large, fp16 overflows at its first scale.
        "train.loss.beta": 1.0,
    }
    return {"options": shared | KINDS[kind] | options, "rows": pairs(8), "val": None}


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("half")
    base = save_base(folder / "base")
    jobs = {}
    for case in selected(request, "half_case"):
        kind, precision, layout = case.split("-")
        jobs[case] = job(base, kind, {"train.precision": precision, **LAYOUTS[layout]})
    failures = launch_jobs(2, jobs, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ESPALIER_CACHE", str(folder / "cache"))
        for kind in KINDS:
            run_job(job(base, kind, {"train.precision": "fp32", "train.export.dtype": "fp32"}), folder / kind)
    return folder, failures


@pytest.mark.parametrize("half_case", CASES)
def test_two_processes_take_every_step_and_export_the_update_of_fp32(runs, half_case):
    folder, failures = runs
    assert half_case not in failures, failures[half_case]
    run = folder / half_case
    exact = folder / half_case.partition("-")[0]
    norms = [[line["grad_norm"] for line in read_log(one)] for one in (run, exact)]
    assert len(norms[0]) == 4
    assert norms[0] == pytest.approx(norms[1], rel=0.1 if "bf16" in half_case else 0.02)
    assert share_of_update(as_served(run / "output"), folder / "base", exact / "output") == pytest.approx(1, abs=0.2)
    if "fp16" in half_case:
        (state,) = run.glob("checkpoints/*/state.json")
        assert json.loads(state.read_text())["loss_scale"]["scale"] < 2**16, "no step overflowed"
