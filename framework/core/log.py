"""Writes and reads a run's `log.jsonl`. It can be read while the run is writing it."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from framework.core.files import sync, writing

Line = Mapping[str, Any]
ROLLOUTS = "rollouts"
# The folder beside the log from which a server reads the present weights during a run.
SERVED_PATCHES = "rollout_patches"
SERVED_WEIGHTS = "rollout_weights"
# The file beside the log with the id that each experiment tracker knows the run by.
TRACKED_RUNS = "trackers.json"
# The file beside the log with the prompts whose answers a report shows before and after training.
PROMPTS = "sample_prompts.json"
# The modes whose metrics make curves, and the group of curves that each belongs to.
CURVES = {"train": "train", "eval": "eval", "baseline": "eval"}


def metrics_as_json(metrics: Mapping[str, Any]) -> str:
    """Return `metrics` as one line of JSON. JSON has no NaN or infinity, so those become null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in metrics.items()
    }
    return json.dumps(finite, default=lambda value: value.tolist())


@dataclass(eq=False)
class RunLog:
    """Appends to `log.jsonl`. Every rank has one, and only that of rank 0, with `is_writer`, writes lines."""

    path: Path
    is_writer: bool

    def write(self, mode: str, **metrics: object) -> None:
        """Append a line with these metrics. `mode` says which kind of line it is, such as `train` or `eval`."""
        if self.is_writer:
            with writing(self.path), self.path.open("a", encoding="utf-8") as file:
                file.write(metrics_as_json({"mode": mode, **metrics}) + "\n")

    def sync(self) -> int:
        """Flush the log to the disk and return its size, so that a checkpoint can record that size."""
        if self.is_writer:
            sync(self.path)
        return self.size

    @property
    def size(self) -> int:
        """The log's size in bytes, which is 0 before it exists."""
        return self.path.stat().st_size if self.path.exists() else 0

    def final_metrics(self) -> dict[str, float]:
        """Return the last `step`, its training metrics as `train_<name>`, and its evaluation's by their own names."""
        lines = list(read_log(self.path))
        steps = [line for line in lines if line["mode"] == "train"]
        if not steps:
            return {}
        trained = {f"train_{name}": value for name, value in metrics_of(steps[-1]).items()}
        return {"step": steps[-1]["step"], **trained, **evaluations(lines).get(steps[-1]["step"], {})}

    def rewind(self, size: int) -> None:
        """Cut the log back to `size` bytes, to forget the steps after a checkpoint that are about to be repeated."""
        self.path.touch()
        os.truncate(self.path, min(size, self.size))


def read_json_lines(path: Path, offset: int = 0, containing: bytes = b"") -> Iterator[Line]:
    """Yield the JSON objects of a file from the byte `offset` on, and nothing if there is no such file.

    Incomplete lines are skipped. So are lines without the bytes `containing`, which spares parsing them.
    """
    if not path.is_file():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for text in file:
            if containing not in text:
                continue
            try:
                line = json.loads(text)
            except ValueError:  # The run may be in the middle of writing it.
                continue
            if isinstance(line, dict):
                yield line


def read_log(path: Path, offset: int = 0, mode: str | None = None) -> Iterator[Line]:
    """Yield the log's lines of one `mode`, or of all modes, from the byte `offset` on.

    A line without a mode is skipped, and so is a curve's line without a step.
    """
    for line in read_json_lines(path, offset, json.dumps(mode).encode() if mode else b""):
        is_wanted = "mode" in line and mode in (None, line["mode"])
        if is_wanted and (type(line.get("step")) is int or line["mode"] not in CURVES):
            yield line


def metrics_of(line: Line) -> dict[str, float]:
    """Return the finite numbers of a log line, except for its step and epoch."""
    numbers = {name: value for name, value in line.items() if type(value) in (int, float) and math.isfinite(value)}
    return {name: value for name, value in numbers.items() if name not in ("step", "epoch")}


def evaluations(lines: Iterable[Line]) -> dict[int, dict[str, float]]:
    """Return the metrics of each evaluation by step. The untrained model's evaluation is at step 0."""
    return {line["step"]: metrics_of(line) for line in lines if CURVES.get(line["mode"]) == "eval"}


def before_and_after(lines: Iterable[Line]) -> dict[str, tuple[float | None, float | None]]:
    """Return each validation metric's value before training and at the last evaluation, or None where it has none.

    A run without evaluations gets the training loss, or reward, of its first step, and the mean of the last tenth of
    its logged steps.
    """
    lines = list(lines)
    if by_step := evaluations(_of_latest_sets(lines)):
        last_step = max(by_step)
        before = by_step.get(0, {})
        after = by_step[last_step] if last_step != 0 else {}
        return {name: (before.get(name), after.get(name)) for name in after or before}
    steps = [metrics_of(line) for line in lines if line["mode"] == "train"]
    key = "reward" if any("rollout_seconds" in step and "reward" in step for step in steps) else "loss"
    name = f"training {key}"
    # A step's loss is taken before its update, so only the first step's is that of the start.
    first = next((metrics_of(line) for line in lines if line["mode"] in ("first", "train") and line["step"] == 1), {})
    later = [metrics_of(line).get(key) for line in lines if line["mode"] == "train" and line["step"] > 1]
    last = [value for value in later if value is not None][-max(1, len(steps) // 10) :]
    return {name: (first.get(key), fmean(last) if last else None)} if key in first or last else {}


def _of_latest_sets(lines: Iterable[Line]) -> list[Line]:
    """Return the evaluations that were of the same validation rows as the last one. A resume may change these."""
    found = []
    hashes = None  # An earlier release has logged none.
    for line in lines:
        if line["mode"] == "start":
            hashes = line.get("val_hashes")
        elif CURVES.get(line["mode"]) == "eval":
            found.append((hashes, line))
    return [line for hashes, line in found if hashes in (None, found[-1][0])]


def format_metric(value: float | None) -> str:
    """Format a value with four decimals, in scientific notation if it is tiny or huge, or as `-` if it is None."""
    if value is None:
        return "-"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3e}"
