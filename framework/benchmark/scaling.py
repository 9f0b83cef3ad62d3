"""What each strategy holds per rank, and how fast two single-thread ranks are beside two runs of their own.

One rank is `python -m framework.benchmark.scaling WAY FOLDER STEPS ROWS [HALF]`.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framework.benchmark.job import Job
from framework.benchmark.measure import measure_ours, our_config, private_mib, worker_environment
from framework.benchmark.synthetic import random_text, write_model
from framework.core.console import say
from framework.core.errors import TrainingError
from framework.core.runtime import distributed

INDEPENDENT = "independent"
WAYS: dict[str, dict[str, Any]] = {
    INDEPENDENT: {},
    "ddp": {},
    "fsdp": {"parallel.type": "FullyShardedDataParallel"},
    "zero3": {"parallel": {"type": "DeepSpeed", "stage": 3}},
    "tp": {"megatron.tensor_model_parallel_size": 2},
    "pp": {"megatron.pipeline_model_parallel_size": 2},
}
SHAPE = "llama-100m"


def run_scaling(ways: Sequence[str], steps: int, rows: int) -> dict[str, dict[str, float]]:
    """`rows` are those of one step of both ranks. The first step is not timed."""
    with tempfile.TemporaryDirectory(prefix="espalier-benchmark-") as name:
        write_model(SHAPE, Path(name, "model"))
        results = {}
        for way in (INDEPENDENT, *ways):
            ranks = _launch(way, Path(name), steps, rows)
            speeds = [rank["tokens"] / rank["seconds"] for rank in ranks]
            results[way] = {
                "tokens_per_second": sum(speeds) if way == INDEPENDENT else min(speeds),
                **{key: max(rank[key] for rank in ranks) for key in ("state_mib", "loaded_mib", "peak_mib")},
            }
            say(f"{way}: {results[way]['tokens_per_second']:.0f} tokens a second")
    return results


def scaling_table(results: dict[str, dict[str, float]]) -> str:
    lines = [
        "| Run | Tokens a second | Of two independent runs | Weights and optimizer MiB | Of one process's "
        "| MiB after loading | Peak MiB |",
        "|---|---|---|---|---|---|---|",
    ]
    for way, row in results.items():
        speed, state = (row[key] / results[INDEPENDENT][key] for key in ("tokens_per_second", "state_mib"))
        sizes = f"{row['state_mib']:,.0f} | {state:.0%} | {row['loaded_mib']:,.0f} | {row['peak_mib']:,.0f}"
        lines.append(f"| {way} | {row['tokens_per_second']:,.0f} | {speed:.0%} | {sizes} |")
    return "\n".join(lines)


def _launch(way: str, folder: Path, steps: int, rows: int) -> list[dict[str, float]]:
    worker = ["-m", __name__, way, str(folder), str(steps), str(rows)]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    commands = [[*worker, "0"], [*worker, "1"]] if way == INDEPENDENT else [[*torchrun, *worker]]
    environment = worker_environment(folder) | {"OMP_NUM_THREADS": "1"}
    with (folder / "output.txt").open("w") as output:
        running = [
            subprocess.Popen([sys.executable, *c], env=environment, stdout=output, stderr=output) for c in commands
        ]
        statuses = [process.wait() for process in running]
    if any(statuses):
        raise TrainingError(f"the run '{way}' failed:\n{(folder / 'output.txt').read_text()[-3000:]}")
    return [json.loads((folder / f"{way}-{rank}.json").read_text(encoding="utf-8")) for rank in (0, 1)]


def _local_bytes(tensor: Any) -> int:
    return getattr(tensor, "ds_tensor", tensor.to_local() if hasattr(tensor, "to_local") else tensor).nbytes


def _rank(way: str, folder: Path, steps: int, size: int, half: int | None) -> None:
    from framework.trainers import SftTrainer

    draw = np.random.RandomState(0)
    lengths = draw.randint(100, 400, (steps + 1) * size)
    rows = [{"text": random_text(draw, SHAPE, length)} for length in lengths]
    if half is not None:
        rows, size = rows[half::2], size // 2
    own = distributed.rank() if half is None else half
    job = Job("sft", str(folder / "model"), size, steps + 1, "fp32", "cpu")
    cfg = our_config(job, folder / f"{way}{half or ''}", 1e-5)
    trainer = SftTrainer(cfg_file=cfg, cfg_options=WAYS[way], train_dataset=rows)
    before = private_mib()
    strategy = trainer.strategy
    loaded = private_mib() - before
    measured = measure_ours(job, trainer)
    states = [value for state in trainer.optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    result = {
        "tokens": sum(row.length for row in trainer.data.train.examples[size:]),
        "seconds": sum(measured.step_seconds[1:]),
        "state_mib": sum(map(_local_bytes, [*strategy.parameters(), *states])) / 2**20,
        "loaded_mib": loaded,
        "peak_mib": measured.peak_mib,
    }
    (folder / f"{way}-{own}.json").write_text(json.dumps(result), encoding="utf-8")
    distributed.barrier()
    os._exit(0)  # The run was broken off, and its groups need no orderly end.


if __name__ == "__main__":
    _rank(
        sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5]) if sys.argv[5:] else None
    )
