"""Measures the time and memory of a training run in this process, and gives worker processes a clean start."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import torch

from framework.benchmark.job import ESPALIER, MALLOC, TUNED, TUNED_ALLOCATOR, HeadJob, Job, Measurement, Record
from framework.core import TrainingError, say
from framework.core.runtime.host_memory import peak_host_memory

if TYPE_CHECKING:
    from transformers import Trainer

_LAUNCHED = "BENCHMARK_WORKER_LAUNCHED_AT"


class MeasurementDone(Exception):
    """Breaks off a run, or a pass, once the part that is measured is over."""


def measure_peer(job: Job, trainer: "Trainer") -> Measurement:
    """Train with a subclass of transformers' `Trainer`, and return the measurement."""
    from transformers import TrainerCallback

    epoch_starts = []
    step_starts = []
    step_ends = []

    class Clock(TrainerCallback):
        def on_epoch_begin(self, *arguments: object, **others: object) -> None:
            epoch_starts.append(time.perf_counter())  # A step begins only after its images have been prepared.

        def on_log(self, *arguments: object, logs: Mapping[str, object], **others: object) -> None:
            if "loss" in logs:
                step_ends.append(time.perf_counter())

        def on_step_begin(self, *arguments: object, **others: object) -> None:
            step_starts.append(time.perf_counter())

    trainer.add_callback(Clock)
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    measurement = finish_measurement(job, step_starts[0], losses)
    return replace(measurement, epoch_seconds=seconds_of_epochs(job, epoch_starts[0], step_ends))


def seconds_of_epochs(job: Job, started: float, step_ends: Sequence[float]) -> list[float]:
    """Return each epoch's time, from the clock's readings at the start and at the end of each step."""
    bounds = [started, *step_ends[job.steps - 1 :: job.steps]]
    return [end - start for start, end in itertools.pairwise(bounds)]


def finish_measurement(job: Job, started: float, losses: list[float]) -> Measurement:
    """Stop the clock that `time.perf_counter` read as `started`, and take the peak memory of the job's device."""
    if job.device == "cuda":
        torch.cuda.synchronize()
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = peak_host_memory()
    seconds = time.perf_counter() - started
    return Measurement(seconds, peak_bytes / 2**20, losses, startup_seconds=max(0.0, started - process_start()))


def process_start() -> float:
    """Return what `time.perf_counter` would have read when this worker was launched, or else now."""
    now = time.time()
    return time.perf_counter() - (now - float(os.environ.get(_LAUNCHED, now)))


def write_rows(path: Path, records: Iterable[Record]) -> Path:
    """Write JSON Lines to `path`, and return it."""
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    return path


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
    environment = {**environment, _LAUNCHED: repr(time.time())}
    worker = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if worker.returncode:
        raise TrainingError(f"the run '{name}' ended with status {worker.returncode}:\n{worker.stderr[-3000:]}")
    return worker


def measure_in_turns(
    job: Job | HeadJob, variants: Sequence[str], records: list[Record], rounds: int
) -> dict[str, list[Measurement]]:
    """Measure each variant in a process of its own, one after another in each round."""
    runs: dict[str, list[Measurement]] = {variant: [] for variant in variants}
    for _ in range(rounds):
        for variant, measurements in runs.items():
            measurements.append(_measure_in_worker(job, variant, records))
            say(f"{variant}: {measurements[-1].seconds:.1f} s")
    return runs


def _measure_in_worker(job: Job | HeadJob, variant: str, records: list[Record]) -> Measurement:
    with scratch_folder() as folder:
        (folder / "job.json").write_text(json.dumps(asdict(job)), encoding="utf-8")
        (folder / "rows.json").write_text(json.dumps(records), encoding="utf-8")
        environment = worker_environment(folder) | (TUNED_ALLOCATOR if variant.endswith((MALLOC, TUNED)) else {})
        worker = run_worker(variant, "framework.benchmark.worker", [variant, str(folder)], environment)
        for line in worker.stderr.splitlines():
            if variant == ESPALIER and line.startswith("warning:"):  # A fallback to slower code must not go unseen.
                say(line)
        return Measurement(**json.loads((folder / "result.json").read_text(encoding="utf-8")))
