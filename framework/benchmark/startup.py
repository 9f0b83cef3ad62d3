"""Measures the time and memory that a run takes to finish its first step, as its data set grows.

Each start is a process of its own: `python -m framework.benchmark.startup FOLDER RUN_NAME`.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from framework.benchmark.measure import private_mib, run_worker, scratch_folder, worker_environment
from framework.benchmark.summary import markdown_table
from framework.benchmark.synthetic import number_tokenizer, qwen3_template, random_text, write_model
from framework.core import say
from framework.data import Encoder, Row, RowParser, RunData, tokenize_sources
from framework.data.readers.sources import Source
from framework.hooks import Hook
from framework.models.patches.replace import replacing
from framework.trainers import SftTrainer

BASELINE_ROWS = 100
QUESTION_TOKENS = 40
ANSWER_TOKENS = 60
TRACE_CALLS = 200
_COLUMNS = (
    ("Seconds to step 1", "seconds", "{:.1f}"),
    ("Private MiB", "private_mib", "{:,.0f}"),
    ("On a second start", "second_seconds", "{:.1f}"),
    ("Private MiB", "second_private_mib", "{:,.0f}"),
    ("Rows tokenized a second", "rows_per_second", "{:,.0f}"),
)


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
    rows = []
    traces = []
    for name, result in results.items():
        if name.isdecimal():
            rows.append([f"{int(name):,}", *(pattern.format(result[key]) for _, key, pattern in _COLUMNS)])
        else:
            traces.append(f"{name}: {result['seconds']:.1f} s, {result['private_mib']:,.0f} MiB more memory")
    table = markdown_table(["Rows", *(heading for heading, _, _ in _COLUMNS)], rows)
    return "\n\n".join([table, *traces])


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
    started = time.perf_counter()
    worker = run_worker(run_name, __name__, [str(folder), run_name], worker_environment(folder))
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
    peak_mib = _peak_tracker()
    figures = {}
    tokenize: Callable[..., None] = RunData.__init__

    def timed_tokenize(data: RunData, *arguments: object, **options: object) -> None:
        started = time.perf_counter()
        tokenize(data, *arguments, **options)
        figures["rows_per_second"] = len(data.rows.examples) / (time.perf_counter() - started)

    class ExitAfterStep(Hook):
        def after_train_iter(self, trainer: object) -> None:
            print(json.dumps({"private_mib": peak_mib(), **figures}), flush=True)
            os._exit(0)

    with replacing(RunData, "__init__", timed_tokenize):
        trainer = SftTrainer(str(folder / "model"), train_dataset=folder / "rows.jsonl", work_dir=folder / run_name)
    trainer.register_hook(ExitAfterStep())
    trainer.train()


def _tokenize_trace(is_kept: bool) -> None:
    """Tokenize an agent's trace of about 100 kB under Qwen3's template, which makes a sequence of each turn."""
    rng = np.random.RandomState(0)
    messages: list[dict[str, Any]] = [{"role": "user", "content": random_text(rng, "tiny", QUESTION_TOKENS)}]
    for _ in range(TRACE_CALLS):
        call = {"name": "search", "arguments": {"query": random_text(rng, "tiny", 5)}}
        messages.append({"role": "assistant", "content": random_text(rng, "tiny", 10), "tool_calls": [call]})
        messages.append({"role": "tool", "content": random_text(rng, "tiny", 85)})
    messages.append({"role": "assistant", "content": "10"})
    tokenizer = number_tokenizer(300, qwen3_template())

    def tokenize(row: Row, max_length: int) -> None:
        tokenize_sources("", [Source("", lambda names: iter([row]))], RowParser("sft"), Encoder(tokenizer), max_length)

    tokenize(Row("", {"text": "10 11"}), 9)  # This does the imports.
    before = private_mib()
    peak_mib = _peak_tracker()
    started = time.perf_counter()
    tokenize(Row("the trace", {"messages": messages}), 2**17 if is_kept else 4096)
    print(json.dumps({"seconds": time.perf_counter() - started, "private_mib": peak_mib() - before}))


if __name__ == "__main__":
    if sys.argv[2] in ("dropped", "kept"):
        _tokenize_trace(is_kept=sys.argv[2] == "kept")
    else:
        _train_one_step(Path(sys.argv[1]), sys.argv[2])
