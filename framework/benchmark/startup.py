"""Measures the time and memory that a run takes to finish its first step, as its data set grows.

Each start is a process of its own: `python -m framework.benchmark.startup FOLDER RUN_NAME`.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from framework.benchmark.measure import private_mib, scratch_folder, worker_environment
from framework.benchmark.synthetic import random_text, write_model
from framework.core.console import say
from framework.core.errors import TrainingError

BASELINE_ROWS = 100
QUESTION_TOKENS = 40
ANSWER_TOKENS = 60


def run_startup(row_counts: Sequence[int]) -> dict[str, dict[str, float]]:
    """Start twice on a file of each size, so that the second start finds the caches of the first."""
    results = {}
    with scratch_folder() as folder:
        write_model("tiny", folder / "model")
        for row_count in (BASELINE_ROWS, *row_counts):
            _write_chats(folder / "rows.jsonl", row_count)
            first = _measure_start(folder, f"{row_count}-1")
            second = _measure_start(folder, f"{row_count}-2")
            results[str(row_count)] = first | {f"second_{key}": value for key, value in second.items()}
            say(f"{row_count:,} rows: {first['seconds']:.1f} s, then {second['seconds']:.1f} s")
    return results


def startup_table(results: dict[str, dict[str, float]]) -> str:
    """Format the results of `run_startup` as Markdown."""
    lines = ["| Rows | Seconds to step 1 | Private MiB | On a second start | Private MiB |", "|---|---|---|---|---|"]
    for row_count, result in results.items():
        first = f"{result['seconds']:.1f} | {result['private_mib']:,.0f}"
        second = f"{result['second_seconds']:.1f} | {result['second_private_mib']:,.0f}"
        lines.append(f"| {int(row_count):,} | {first} | {second} |")
    return "\n".join(lines)


def _write_chats(path: Path, count: int) -> None:
    rng = np.random.RandomState(0)
    # The two pools have coprime sizes, so a pair of texts repeats only after millions of rows.
    questions = [random_text(rng, "tiny", QUESTION_TOKENS) for _ in range(2043)]
    answers = [random_text(rng, "tiny", ANSWER_TOKENS) for _ in range(2063)]
    with path.open("w", encoding="utf-8") as file:
        for index in range(count):
            messages = [
                {"role": "user", "content": questions[index % len(questions)]},
                {"role": "assistant", "content": answers[index % len(answers)]},
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def _measure_start(folder: Path, run_name: str) -> dict[str, float]:
    command = [sys.executable, "-m", __name__, str(folder), run_name]
    started = time.perf_counter()
    worker = subprocess.run(command, env=worker_environment(folder), capture_output=True, text=True, check=False)
    if worker.returncode:
        raise TrainingError(f"the run ended with status {worker.returncode}:\n{worker.stderr[-3000:]}")
    return {"seconds": time.perf_counter() - started, "private_mib": float(worker.stdout.split()[-1])}


def _train_one_step(folder: Path, run_name: str) -> None:
    """Train for one step, print the peak of private memory in MiB, and end the process."""
    from framework.hooks import Hook
    from framework.trainers import SftTrainer

    peak_mib = 0.0

    def track_peak() -> None:
        nonlocal peak_mib
        while True:
            peak_mib = max(peak_mib, private_mib())
            time.sleep(0.02)

    class ExitAfterStep(Hook):
        def after_train_iter(self, trainer: Any) -> None:
            print(max(peak_mib, private_mib()), flush=True)
            os._exit(0)

    threading.Thread(target=track_peak, daemon=True).start()
    trainer = SftTrainer(str(folder / "model"), train_dataset=folder / "rows.jsonl", work_dir=folder / run_name)
    trainer.register_hook(ExitAfterStep())
    trainer.train()


if __name__ == "__main__":
    _train_one_step(Path(sys.argv[1]), sys.argv[2])
