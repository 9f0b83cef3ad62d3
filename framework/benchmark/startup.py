"""Measures the time and memory that a run takes to finish its first step, as its data set grows.

Each start is a process of its own: `python -m framework.benchmark.startup FOLDER RUN_NAME`.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from framework.benchmark.measure import private_mib, scratch_folder, worker_environment
from framework.benchmark.synthetic import number_tokenizer, random_text, write_model
from framework.core.console import say
from framework.core.errors import TrainingError

BASELINE_ROWS = 100
QUESTION_TOKENS = 40
ANSWER_TOKENS = 60
TRACE_CALLS = 200


def run_startup(row_counts: Sequence[int]) -> dict[str, dict[str, float]]:
    """Start twice on a file of each size, so that the second start finds the caches of the first."""
    results = {}
    with scratch_folder() as folder:
        write_model("tiny", folder / "model")
        for row_count in (BASELINE_ROWS, *row_counts):
            _write_chats(folder / "rows.jsonl", row_count)
            first = _measure_start(folder, f"{row_count}-1")
            second = _measure_start(folder, f"{row_count}-2")
            results[str(row_count)] = first | {
                f"second_{key}": value for key, value in second.items() if key != "rows_per_second"
            }
            say(f"{row_count:,} rows: {first['seconds']:.1f} s, then {second['seconds']:.1f} s")
        if find_spec("trl") is not None:  # It has Qwen3's template.
            for fate in ("dropped", "kept"):
                results[f"A trace of {TRACE_CALLS} calls, {fate}"] = _measure_start(folder, fate)
    return results


def startup_table(results: dict[str, dict[str, float]]) -> str:
    """Format the results of `run_startup` as Markdown."""
    header = "| Rows | Seconds to step 1 | Private MiB | On a second start | Private MiB | Rows tokenized a second |"
    lines, traces = [header, "|---|---|---|---|---|---|"], []
    for row_count, result in results.items():
        if not row_count.isdecimal():
            traces += ["", f"{row_count}: {result['seconds']:.1f} s, {result['private_mib']:,.0f} MiB more memory"]
            continue
        first = f"{result['seconds']:.1f} | {result['private_mib']:,.0f}"
        second = f"{result['second_seconds']:.1f} | {result['second_private_mib']:,.0f}"
        lines.append(f"| {int(row_count):,} | {first} | {second} | {result['rows_per_second']:,.0f} |")
    return "\n".join(lines + traces)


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
    return {"seconds": time.perf_counter() - started, **json.loads(worker.stdout.splitlines()[-1])}


def _peak_tracker() -> Callable[[], float]:
    """Start watching the private memory, and return a function that gives its peak so far in MiB."""
    peak_mib = 0.0

    def track() -> None:
        nonlocal peak_mib
        while True:
            peak_mib = max(peak_mib, private_mib())
            time.sleep(0.02)

    threading.Thread(target=track, daemon=True).start()
    return lambda: max(peak_mib, private_mib())


def _train_one_step(folder: Path, run_name: str) -> None:
    """Train for one step, print the peak of private memory and the rate of tokenizing, and end the process."""
    from framework.data.run_data import RunData
    from framework.hooks import Hook
    from framework.trainers import SftTrainer

    peak_mib, figures, tokenize = _peak_tracker(), {}, RunData.__init__

    def timed_tokenize(data: RunData, *arguments: Any) -> None:
        started = time.perf_counter()
        tokenize(data, *arguments)
        figures["rows_per_second"] = len(data.rows.examples) / (time.perf_counter() - started)

    class ExitAfterStep(Hook):
        def after_train_iter(self, trainer: Any) -> None:
            print(json.dumps({"private_mib": peak_mib(), **figures}), flush=True)
            os._exit(0)

    with mock.patch.object(RunData, "__init__", timed_tokenize):
        trainer = SftTrainer(str(folder / "model"), train_dataset=folder / "rows.jsonl", work_dir=folder / run_name)
    trainer.register_hook(ExitAfterStep())
    trainer.train()


def _tokenize_trace(is_kept: bool) -> None:
    """Tokenize an agent's trace of about 100 kB under Qwen3's template, which makes a sequence of each turn."""
    from framework.data import Encoder, Row, RowParser, tokenize_sources
    from framework.data.readers.sources import Source

    rng = np.random.RandomState(0)
    messages: list[dict[str, Any]] = [{"role": "user", "content": random_text(rng, "tiny", QUESTION_TOKENS)}]
    for _ in range(TRACE_CALLS):
        call = {"name": "search", "arguments": {"query": random_text(rng, "tiny", 5)}}
        messages.append({"role": "assistant", "content": random_text(rng, "tiny", 10), "tool_calls": [call]})
        messages.append({"role": "tool", "content": random_text(rng, "tiny", 85)})
    row = Row("the trace", {"messages": [*messages, {"role": "assistant", "content": "10"}]})
    tokenizer = number_tokenizer(300, (files("trl") / "chat_templates/qwen3.jinja").read_text(encoding="utf-8"))
    tokenize_sources(
        "", [Source("", lambda names: iter([Row("", {"text": "10 11"})]))], RowParser("sft"), Encoder(tokenizer), 9
    )  # This does the imports.
    before, peak_mib, started = private_mib(), _peak_tracker(), time.perf_counter()
    tokenize_sources(
        "", [Source("", lambda names: iter([row]))], RowParser("sft"), Encoder(tokenizer), 2**17 if is_kept else 4096
    )
    print(json.dumps({"seconds": time.perf_counter() - started, "private_mib": peak_mib() - before}))


if __name__ == "__main__":
    if sys.argv[2] in ("dropped", "kept"):
        _tokenize_trace(is_kept=sys.argv[2] == "kept")
    else:
        _train_one_step(Path(sys.argv[1]), sys.argv[2])
