"""Measures each parallel strategy's speed and memory on two single-thread ranks, beside two independent runs.

Each rank is a process of its own: `python -m framework.benchmark.scaling VARIANT FOLDER STEPS BATCH_SIZE [HALF]`.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from framework.benchmark.job import Job
from framework.benchmark.measure import private_mib, scratch_folder, worker_environment
from framework.benchmark.summary import markdown_table
from framework.benchmark.synthetic import random_text, write_model
from framework.benchmark.with_espalier import measure_trainer, trainer_for
from framework.core import TrainingError, say
from framework.core.runtime import distributed

INDEPENDENT = "independent"
CONFIG_OPTIONS: dict[str, dict[str, object]] = {
    INDEPENDENT: {},
    "ddp": {},
    "fsdp": {"parallel.type": "FullyShardedDataParallel"},
    "zero3": {"parallel": {"type": "DeepSpeed", "stage": 3}},
    "tp": {"megatron.tensor_model_parallel_size": 2},
    "pp": {"megatron.pipeline_model_parallel_size": 2},
}
SHAPE = "llama-100m"
_HEADINGS = (
    "Run",
    "Tokens a second",
    "Of two independent runs",
    "Weights and optimizer MiB",
    "Of one process's",
    "MiB after loading",
    "Peak MiB",
)


def run_scaling(variants: Sequence[str], steps: int, batch_size: int) -> dict[str, dict[str, float]]:
    """Return the throughput and the memory per rank of two independent runs, and of each variant.

    `batch_size` counts the rows of both ranks. One untimed step comes before the `steps` timed ones.
    """
    results = {}
    with scratch_folder() as folder:
        write_model(SHAPE, folder / "model")
        for variant in (INDEPENDENT, *variants):
            ranks = _launch_ranks(variant, folder, steps, batch_size)
            # An independent run counts the tokens of its half, and a strategy's rank those of the global batch.
            speeds = [rank["tokens"] / rank["seconds"] for rank in ranks]
            results[variant] = {
                "tokens_per_second": sum(speeds) if variant == INDEPENDENT else min(speeds),
                **{key: max(rank[key] for rank in ranks) for key in ("state_mib", "loaded_mib", "peak_mib")},
            }
            say(f"{variant}: {results[variant]['tokens_per_second']:.0f} tokens a second")
    return results


def scaling_table(results: dict[str, dict[str, float]]) -> str:
    """Format the results of `run_scaling` as Markdown."""
    baseline = results[INDEPENDENT]
    rows = [
        [
            variant,
            f"{result['tokens_per_second']:,.0f}",
            f"{result['tokens_per_second'] / baseline['tokens_per_second']:.0%}",
            f"{result['state_mib']:,.0f}",
            f"{result['state_mib'] / baseline['state_mib']:.0%}",
            f"{result['loaded_mib']:,.0f}",
            f"{result['peak_mib']:,.0f}",
        ]
        for variant, result in results.items()
    ]
    return markdown_table(_HEADINGS, rows)


def _launch_ranks(variant: str, folder: Path, steps: int, batch_size: int) -> list[dict[str, float]]:
    worker = ["-m", __name__, variant, str(folder), str(steps), str(batch_size)]
    if variant == INDEPENDENT:
        commands = [[sys.executable, *worker, half] for half in ("0", "1")]
    else:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        commands = [[sys.executable, *torchrun, *worker]]
    environment = worker_environment(folder) | {"OMP_NUM_THREADS": "1"}
    with (folder / "output.txt").open("w") as output:
        processes = [subprocess.Popen(command, env=environment, stdout=output, stderr=output) for command in commands]
        statuses = [process.wait() for process in processes]
    if any(statuses):
        raise TrainingError(f"the run '{variant}' failed:\n{(folder / 'output.txt').read_text()[-3000:]}")
    return [json.loads((folder / f"{variant}-{rank}.json").read_text(encoding="utf-8")) for rank in (0, 1)]


def _local_bytes(tensor: torch.Tensor) -> int:
    """Return the size of this rank's shard of `tensor`."""
    if hasattr(tensor, "ds_tensor"):  # A parameter under ZeRO stage 3.
        return tensor.ds_tensor.nbytes
    return distributed.local_shard(tensor).nbytes


def _run_rank(variant: str, folder: Path, steps: int, batch_size: int, half: int | None = None) -> None:
    """Train as one rank, write its measurements, and exit. An independent run takes one `half` of the rows."""
    rng = np.random.RandomState(0)
    lengths = rng.randint(100, 400, (steps + 1) * batch_size)
    records = [{"text": random_text(rng, SHAPE, length)} for length in lengths]
    rank = distributed.rank()
    run_folder = folder / variant
    if half is not None:
        rank = half
        run_folder = folder / f"{variant}-{half}"
        records = records[half::2]
        batch_size //= 2
    job = Job("sft", str(folder / "model"), batch_size, steps + 1, "fp32", "cpu", learning_rate=1e-5)
    trainer = trainer_for(job, records, run_folder, CONFIG_OPTIONS[variant])

    mib_before_loading = private_mib()
    strategy = trainer.engine.load().strategy  # This loads and shards the model.
    loaded_mib = private_mib() - mib_before_loading
    measurement = measure_trainer(job, trainer)
    optimizer_tensors = [
        value for state in trainer.optimizer.state.values() for value in state.values() if torch.is_tensor(value)
    ]
    result = {
        "tokens": sum(example.length for example in trainer.data.train.examples[batch_size:]),
        "seconds": sum(measurement.step_seconds[1:]),
        "state_mib": sum(map(_local_bytes, [*strategy.parameters(), *optimizer_tensors])) / 2**20,
        "loaded_mib": loaded_mib,
        "peak_mib": measurement.peak_mib,
    }
    (folder / f"{variant}-{rank}.json").write_text(json.dumps(result), encoding="utf-8")
    distributed.barrier()
    os._exit(0)  # The run was broken off, and its process groups need no orderly shutdown.


if __name__ == "__main__":
    _run_rank(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
