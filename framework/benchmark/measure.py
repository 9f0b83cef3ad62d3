"""Measures the time and memory of a training run in this process, and gives worker processes a clean start."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import torch

from framework.benchmark.job import Job, Measurement
from framework.core import TrainingError
from framework.core.runtime.host_memory import peak_host_memory

if TYPE_CHECKING:
    from transformers import Trainer


class MeasurementDone(Exception):
    """Breaks off a run, or a pass, once the part that is measured is over."""


def measure_peer(job: Job, trainer: "Trainer") -> Measurement:
    """Train with a subclass of transformers' `Trainer`, and return the measurement."""
    started = time.perf_counter()
    trainer.train()
    return finish_measurement(job, started, [line["loss"] for line in trainer.state.log_history if "loss" in line])


def finish_measurement(job: Job, started: float, losses: list[float]) -> Measurement:
    """Stop the clock that `time.perf_counter` read as `started`, and take the peak memory of the job's device."""
    if job.device == "cuda":
        torch.cuda.synchronize()
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = peak_host_memory()
    return Measurement(time.perf_counter() - started, peak_bytes / 2**20, losses)


def private_mib() -> float:
    """Return this process's resident memory in MiB, without the files that are mapped into it."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 2**20


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder, and remove it afterwards."""
    with tempfile.TemporaryDirectory(prefix="espalier-benchmark-") as name:
        yield Path(name)


def worker_environment(folder: Path) -> dict[str, str]:
    """Return the environment of a worker that imports this copy of the package and keeps its caches in `folder`."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    cache = str(folder / "cache")
    return {
        # The peers load their models with transformers' defaults, which would download kernels from the Hub.
        "USE_HUB_KERNELS": "NO",
        **os.environ,
        "ESPALIER_CACHE": cache,
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


def run_worker(
    name: str, module: str, arguments: Sequence[str], environment: Mapping[str, str]
) -> subprocess.CompletedProcess[str]:
    """Run a module in a fresh process, and return its output. If it fails, the error calls it the run `name`."""
    command = [sys.executable, "-m", module, *arguments]
    worker = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if worker.returncode:
        raise TrainingError(f"the run '{name}' ended with status {worker.returncode}:\n{worker.stderr[-3000:]}")
    return worker
