"""Quantized weights and 8-bit optimizer state on two processes, against one."""

import pytest
import torch
from safetensors.torch import load_file

from tests.parallel.jobs import assert_exports_again, assert_same_run, job, launch_jobs
from tests.support.ranks import run_job
from tests.support.runs import read_log

pytestmark = pytest.mark.slow
CASES = "nf4-ddp", "nf4-fsdp", "int8_bf16-fsdp", "adamw8bit-ddp", "adamw8bit-fsdp"


@pytest.fixture(scope="module")
def folder(root, tmp_path_factory):
    """Besides the cases, `stopped` takes two steps under FSDP and `resumed` one, and then each takes the rest."""
    folder, jobs = tmp_path_factory.mktemp("quantized"), {case: job(root, *case.split("-")) for case in CASES}
    saving = job(root, "adamw8bit", "fsdp")
    saving["options"]["train.checkpoint.period.by_epoch"] = False
    jobs["stopped"], jobs["resumed"] = saving | {"kill_before": 3}, saving | {"kill_before": 2}
    jobs["rest"] = saving | {"work_dir": str(folder / "resumed")}
    assert launch_jobs(2, jobs, folder) == {}
    return folder


def tensors(work_dir, step, prefix):
    paths = (work_dir / "checkpoints" / f"step-{step:08}").glob(f"{prefix}*.safetensors")
    return {name: tensor for path in paths for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("name", CASES)
def test_the_run_is_that_of_one_process(name, folder, alone):
    assert_same_run(folder / name, alone(name.partition("-")[0]), 2e-2 if "bf16" in name else 1e-4)


def test_fsdp_shards_the_quantized_weights_and_exports_them(folder, espalier):
    ddp, fsdp = (read_log(folder / name, "start")[0]["local_parameters"] for name in ("nf4-ddp", "nf4-fsdp"))
    assert fsdp == pytest.approx(ddp / 2, rel=0.01)
    assert_exports_again(folder / "nf4-fsdp", espalier)


def test_8_bit_state_resumes_bit_for_bit_under_fsdp(folder):
    for prefix in ("model", "optimizer"):
        resumed, unbroken = (tensors(folder / name, 3, prefix) for name in ("resumed", "adamw8bit-fsdp"))
        torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert any(tensor.dtype == torch.uint8 for tensor in resumed.values())


def test_8_bit_state_resumes_on_another_number_of_processes(folder, root, alone):
    run_job(job(root, "adamw8bit"), folder / "stopped")
    assert [line["first_step"] for line in read_log(folder / "stopped", "start")] == [1, 3]
    assert_same_run(folder / "stopped", alone("adamw8bit"))
