"""How long a run takes to its first step, and in how much memory, as its data grows.

One start is `python -m framework.benchmark.startup FOLDER NAME`.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from framework.benchmark.measure import private_mib, worker_environment
from framework.benchmark.synthetic import random_text, write_model
from framework.core.console import say
from framework.core.errors import TrainingError

TINY = 100
# The tokens of a question and of an answer.
LENGTHS = 40, 60


def run_startup(sizes: Sequence[int]) -> dict[str, dict[str, float]]:
    results = {}
    with tempfile.TemporaryDirectory(prefix="espalier-benchmark-") as name:
        write_model("tiny", Path(name, "model"))
        for rows in (TINY, *sizes):
            _write_rows(Path(name, "rows.jsonl"), rows)
            first, second = (_start(Path(name), f"{rows}-{start}") for start in (1, 2))
            results[str(rows)] = {**first, **{f"second_{key}": value for key, value in second.items()}}
            say(f"{rows:,} rows: {first['seconds']:.1f} s, then {second['seconds']:.1f} s")
    return results


def startup_table(results: dict[str, dict[str, float]]) -> str:
    lines = ["| Rows | Seconds to step 1 | Private MiB | On a second start | Private MiB |", "|---|---|---|---|---|"]
    for rows, row in results.items():
        starts = (f"{row[f'{which}seconds']:.1f} | {row[f'{which}private_mib']:,.0f}" for which in ("", "second_"))
        lines.append(f"| {int(rows):,} | {' | '.join(starts)} |")
    return "\n".join(lines)


def _write_rows(path: Path, count: int) -> None:
    draw = np.random.RandomState(0)
    questions, answers = ([random_text(draw, "tiny", length) for _ in range(2003 + length)] for length in LENGTHS)
    with path.open("w", encoding="utf-8") as file:
        for index in range(count):
            turns = ("user", questions[index % len(questions)]), ("assistant", answers[index % len(answers)])
            file.write(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}) + "\n")


def _start(folder: Path, name: str) -> dict[str, float]:
    started, command = time.perf_counter(), [sys.executable, "-m", __name__, str(folder), name]
    done = subprocess.run(command, env=worker_environment(folder), capture_output=True, text=True, check=False)
    if done.returncode:
        raise TrainingError(f"the run ended with status {done.returncode}:\n{done.stderr[-3000:]}")
    return {"seconds": time.perf_counter() - started, "private_mib": float(done.stdout.split()[-1])}


def _first_step(folder: Path, name: str) -> None:
    from framework.hooks import Hook
    from framework.trainers import SftTrainer

    peak = 0.0

    def watch() -> None:
        nonlocal peak
        while True:
            peak = max(peak, private_mib())
            time.sleep(0.02)

    class Leave(Hook):
        def after_train_iter(self, trainer: Any) -> None:
            print(max(peak, private_mib()), flush=True)
            os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    trainer = SftTrainer(str(folder / "model"), train_dataset=folder / "rows.jsonl", work_dir=folder / name)
    trainer.register_hook(Leave())
    trainer.train()


if __name__ == "__main__":
    _first_step(Path(sys.argv[1]), sys.argv[2])
