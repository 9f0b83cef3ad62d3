"""Measures the time and memory of a training run in this process, and gives worker processes a clean start."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from framework.benchmark.job import Job, Measurement
from framework.core.runtime.host_memory import peak_host_memory


class _LastStepDone(Exception):
    """Ends a run before it saves, because neither side is timed for saving."""


def measure_espalier(job: Job, trainer: Any) -> Measurement:
    """Train with an Espalier trainer up to the end of its last step, and return the measurement."""
    from framework.hooks import Hook

    steps = []

    class Recorder(Hook):
        def after_train_iter(self, trainer: Any) -> None:
            steps.append(trainer.train_outputs)
            if self.is_last_iter(trainer):
                raise _LastStepDone

    trainer.register_hook(Recorder())
    trainer.model.train()  # This loads the weights before the clock starts.
    started = time.perf_counter()
    with suppress(_LastStepDone):
        trainer.train()
    compile_seconds = trainer.engine.loaded.compile_seconds if trainer.engine.loaded.is_compiled else 0.0
    return replace(
        finish_measurement(job, started + compile_seconds, [step["loss"] for step in steps]),
        compile_seconds=compile_seconds,
        utilisations=[step["mfu"] for step in steps if "mfu" in step],
        step_seconds=[step["step_seconds"] for step in steps],
    )


def measure_peer(job: Job, trainer: Any) -> Measurement:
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
    paths = [str(Path(__file__).parents[2])]
    if inherited := os.environ.get("PYTHONPATH"):
        paths.append(inherited)
    cache = str(folder / "cache")
    return {
        # The peers load their models with transformers' defaults, which would download kernels from the Hub.
        "USE_HUB_KERNELS": "NO",
        **os.environ,
        "ESPALIER_CACHE": cache,
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "PYTHONPATH": os.pathsep.join(paths),
    }
