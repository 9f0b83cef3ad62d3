"""The commands in several processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ranks import ROOT, free_port, rank_environment
from tests.support.runs import pairs, read_log, write_jsonl

# One rank is slow to read its rows, and the other then fails while the first waits for it in a collective.
PLUGIN = """
import os, signal, time
from framework import HOOKS, UserError
from framework.hooks import Hook

@HOOKS.register_module()
class Trouble(Hook):
    def after_init(self, trainer):
        time.sleep(2 * (os.environ["RANK"] == "0"))

    def before_train_iter(self, trainer):
        if trainer.step == 1 and os.environ["RANK"] == "1":
            raise UserError("rank one has had enough")
"""


@pytest.fixture
def config(saved):
    cfg = {
        "device": "cpu",
        "model": {"name_or_path": saved()},
        "dataset": {"train": write_jsonl("rows.jsonl", pairs(5)), "val": write_jsonl("val.jsonl", pairs(1, seed=1))},
        "train": {
            "type": "dpo-trainer",
            "work_dir": "run",
            "precision": "fp32",
            "dataloader": {"global_batch_size": 4},
        },
    }
    Path("job.json").write_text(json.dumps(cfg))
    return "job.json"


@pytest.mark.slow
def test_torchrun_trains_once_and_speaks_once(config):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    done = subprocess.run([*torchrun, ROOT / "tools/train.py", config], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("the model is in") == 1
    assert read_log("run", "start")[0]["strategy"] == "DistributedDataParallel on 2 processes"
    assert [line["step"] for line in read_log("run")] == [1, 2]


@pytest.mark.slow
def test_when_one_rank_fails_all_exit_with_its_error(config):
    Path("trouble.py").write_text(PLUGIN)
    command, port = [sys.executable, ROOT / "tools/train.py", config, "plugins=trouble.py"], free_port()
    ranks = [
        subprocess.Popen(
            [*command, 'train.hooks=["Trouble"]'],
            env=os.environ | rank_environment(rank, 2, port),
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    try:
        for rank in ranks:
            errors = rank.communicate(timeout=300)[1]
            assert rank.returncode == 2
            assert errors.count("error on rank 1: rank one has had enough") == 1
            assert "Traceback" not in errors
    finally:
        for rank in ranks:
            rank.kill()
    assert not Path("run/output").exists()


@pytest.mark.slow
def test_a_rank_that_falls_silent_ends_the_others_with_a_message(config):
    Path("trouble.py").write_text(
        PLUGIN.replace('raise UserError("rank one has had enough")', "os.kill(os.getpid(), signal.SIGSTOP)")
    )
    command = [sys.executable, ROOT / "tools/train.py", config, "plugins=trouble.py", 'train.hooks=["Trouble"]']
    environment, port = os.environ | {"ESPALIER_SILENCE_TIMEOUT": "6"}, free_port()
    ranks = [
        subprocess.Popen(command, env=environment | rank_environment(rank, 2, port), stderr=subprocess.PIPE, text=True)
        for rank in (0, 1)
    ]
    try:
        errors = ranks[0].communicate(timeout=300)[1]
    finally:
        for rank in ranks:
            rank.kill()
    assert ranks[0].returncode == 1
    assert errors.count("nothing has come from rank 1 for 6 seconds") == 1
    assert len(read_log("run")) == 1


STUCK = """
import time, torch
from framework import HOOKS
from framework.hooks import Hook

@HOOKS.register_module()
class Stuck(Hook):
    def after_init(self, trainer):
        time.sleep(18 * trainer.is_main)  # As if it were tokenizing.

    def before_train_iter(self, trainer):
        print("training has begun", flush=True)
        torch.distributed.all_reduce(torch.zeros(1)) if trainer.is_main else time.sleep(600)
"""


@pytest.mark.slow
def test_a_stuck_collective_ends_sooner_than_a_wait_for_another_ranks_work(config):
    Path("stuck.py").write_text(STUCK)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    command = [*torchrun, ROOT / "tools/train.py", config, "plugins=stuck.py", 'train.hooks=["Stuck"]']
    environment = os.environ | {"ESPALIER_COLLECTIVE_TIMEOUT": "15"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.stdout.count("training has begun") == 2, done.stderr
    assert done.returncode == 1
    assert "Timed out waiting 15000ms" in done.stderr
