"""Kills runs at random moments and checks that none is lost: `python -m tests.soak.kills [KILLS]`.

Each run is started again and again, forked after the imports so that the kills fall into its own work.
"""

import json
import multiprocessing.connection
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

import deepspeed  # noqa: F401
import megatron.core  # noqa: F401
import peft  # noqa: F401
import torch

from framework import HOOKS
from framework.cli import main
from framework.hooks import Hook
from tests.support import sentences, tiny
from tests.support.ranks import free_port, rank_environment
from tests.support.runs import ROWS, read_log, without_timings, write_jsonl

# The trainer, the number of processes, and what else differs.
RUNS = [
    ("sft", 1, ["train.precision=fp16"]),
    ("dpo", 1, ['model.lora={"r": 4}']),
    ("kto", 1, []),
    ("embedding", 1, []),
    ("dpo", 2, []),
    ("embedding", 2, []),
    ("sft", 3, []),
    ("dpo", 2, ["parallel.type=FullyShardedDataParallel"]),
    ("sft", 2, ['parallel={"type": "DeepSpeed", "stage": 3}']),
    ("kto", 2, ["megatron.pipeline_model_parallel_size=2"]),
]


@HOOKS.register_module()
class RunningMean(Hook):
    """Has a state, and puts it into the log."""

    PRIORITY = "VERY_HIGH"
    mean = 0.0

    def after_train_iter(self, trainer):
        self.mean = trainer.train_outputs["mean"] = 0.9 * self.mean + 0.1 * trainer.train_outputs["loss"]

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


def write_job(kind):
    rows = sentences.classed(30) if kind == "embedding" else ROWS[kind](30)
    dropout = {"hidden_dropout_prob": 0.1} if kind == "embedding" else {"attention_dropout": 0.1}
    every = {"by_epoch": False, "interval": 2}
    cfg = {
        "device": "cpu",
        "model": {"name_or_path": (sentences if kind == "embedding" else tiny).save(f"{kind}-model", **dropout)},
        "dataset": {"train": write_jsonl(f"{kind}.jsonl", rows), "val_ratio": 0.2},
        "evaluation": {"period": every | {"interval": 3}},
        "train": {
            "type": f"{kind}-trainer",
            "precision": "fp32",
            "max_epochs": 3,
            "dataloader": {"global_batch_size": 5},
            "optimizer": {"lr": 1e-2},
            "checkpoint": {"period": every, "best": {"metric_key": "loss"}},
            "hooks": ["RunningMean"],
        },
    }
    Path(f"{kind}.json").write_text(json.dumps(cfg))


def _rank(environment, arguments):
    os.environ.update(environment)
    output = os.open("output.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(output, stream)
    os._exit(main(arguments))


def attempt(kind, processes, options, folder, seconds=None):
    """Whether the run finished. After `seconds`, all its processes get SIGKILL."""
    arguments, port = ["train", f"{kind}.json", f"train.work_dir={folder}/run", *options], free_port()
    ranks = []
    for rank in range(processes):
        environment = {
            "ESPALIER_CACHE": f"{folder}/cache",
            **(rank_environment(rank, processes, port) if processes > 1 else {}),
        }
        ranks.append(multiprocessing.get_context("fork").Process(target=_rank, args=(environment, arguments)))
        ranks[-1].start()
    deadline = time.monotonic() + (seconds or 600)
    for rank in ranks:
        rank.join(max(0, deadline - time.monotonic()))
    statuses = [rank.exitcode for rank in ranks]
    for rank in ranks:
        rank.kill()
    for rank in ranks:
        rank.join()
    assert not any(statuses), Path("output.txt").read_text()[-3000:]
    return None not in statuses


def result(folder):
    lines = {mode: list(map(without_timings, read_log(f"{folder}/run", mode))) for mode in ("train", "eval", "best")}
    return lines, [Path(folder, "run", name, "model.safetensors").read_bytes() for name in ("output", "output_best")]


def soak(kills):
    draw, total = random.Random(), 0
    for kind, processes, options in RUNS:
        write_job(kind)
        started = time.monotonic()
        assert attempt(kind, processes, options, "unbroken")
        seconds, done, finished = time.monotonic() - started, 0, 0
        while done * len(RUNS) < kills:
            while not attempt(
                kind, processes, options, "broken", draw.uniform(0.01, seconds) if done < kills else None
            ):
                done += 1
            assert result("broken") == result("unbroken"), f"{kind} on {processes}: a run was lost"
            shutil.rmtree("broken")
            finished += 1
        shutil.rmtree("unbroken")
        total += done
        print(f"{kind} on {processes}", *options, f"- {done} kills in {finished} runs, none lost", flush=True)
    print(f"{total} kills, none lost")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        soak(int(sys.argv[1]) if sys.argv[1:] else 50)
