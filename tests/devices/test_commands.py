"""Runs whole commands through `python -m tests.simulator`, from another folder, with the processes that they start."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from framework.doctor.training import TOLERANCES
from tests.support.runs import pairs, read_log, write_jsonl

pytestmark = pytest.mark.slow
CHECKOUT = Path(__file__).parents[2]


def simulate(*arguments, status=0, **variables):
    command = [sys.executable, "-m", "tests.simulator", *arguments]
    environment = os.environ | {"PYTHONPATH": str(CHECKOUT), "OMP_NUM_THREADS": "1"} | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def test_a_command_keeps_its_arguments_status_and_hubs_and_imports_no_torch():
    code = (
        "import os, sys; "
        "print(sys.argv[1:], os.environ['HF_ENDPOINT'], os.environ['HF_HUB_OFFLINE'], 'torch' in sys.modules); "
        "sys.exit(3)"
    )
    output = simulate("910b", "-c", code, "--memory", status=3, HF_ENDPOINT="a mirror", HF_HUB_OFFLINE="1")
    assert output == "['--memory'] a mirror 1 False\n"


def test_the_doctors_workers_have_the_card():
    report = json.loads(simulate("4090", "-m", "framework", "doctor", "--json", "--only", "head"))
    assert "RTX 4090" in json.dumps(report)
    assert {(row["status"], row["path"]) for row in report["checks"]} == {("pass", "triton")}


def test_two_ranks_of_torchrun_train_as_one_cpu_does(saved, espalier):
    """Generating before the first step leaves FSDP with a gather that it ends through an event."""
    cfg = {
        "model": {"name_or_path": saved()},
        "dataset": {"train": write_jsonl("pairs.jsonl", pairs(8)), "val": "pairs.jsonl"},
        "train": {"type": "dpo-trainer", "logging": {"interval": 1}, "dataloader": {"global_batch_size": 4}},
        "evaluation": {"generation": {"max_new_tokens": 2}},
    }
    Path("job.json").write_text(json.dumps(cfg))
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    job = "train", "job.json", "train.work_dir=cards", "parallel.type=FullyShardedDataParallel"
    simulate("h100", *torchrun, "-m", "framework", *job, HF_HUB_OFFLINE="1")
    assert espalier("train", "job.json", "train.work_dir=cpu", "device=cpu", "train.precision=fp32")[0] == 0
    (start,) = read_log("cards", "start")
    assert (start["device"], start["precision"]) == ("cuda:0", "bf16")
    assert start["local_parameters"] < start["parameters"]
    for name in ("loss", "grad_norm"):
        expected = [line[name] for line in read_log("cpu")]
        assert [line[name] for line in read_log("cards")] == pytest.approx(expected, rel=TOLERANCES["bf16"])
