"""A run's `log.jsonl`. It can be read while the run is writing it."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from framework.core.files import sync, writing

Line = Mapping[str, Any]
PROMPTS = "sample_prompts.json"
"""Beside the log: what a report needs to show answers before and after."""
CURVES = {"train": "train", "eval": "eval", "baseline": "eval"}
"""The modes whose figures make curves, and the group of curves that each belongs to."""
_DETAILS = re.compile(
    r"logps/|rewards/(chosen|rejected)|_(euclidean|manhattan|dot_product)|\bdim\d+/(?!margin|ndcg|spearman_cosine)"
)


def metrics_as_json(metrics: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in metrics.items()}
    return json.dumps(finite, default=lambda value: value.tolist())


class RunLog:
    """`log.jsonl`, which rank 0 writes."""

    def __init__(self, path: Path, is_writer: bool) -> None:
        self.path, self.is_writer = path, is_writer

    def write(self, mode: str, **metrics: Any) -> None:
        if not self.is_writer:
            return
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(metrics_as_json({"mode": mode, **metrics}) + "\n")

    def sync(self) -> int:
        """Put it on disk, as a checkpoint that records its size will be, and return that size."""
        if self.is_writer:
            sync(self.path)
        return self.size

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def rewind(self, size: int) -> None:
        """Forget the steps after a checkpoint, which are about to be taken again."""
        self.path.touch()
        os.truncate(self.path, min(size, self.size))


def read_json_lines(path: Path, offset: int = 0, holding: bytes = b"") -> Iterator[Line]:
    """The whole lines from the byte `offset` on. Only those `holding` these bytes are parsed."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for text in file:
            with suppress(ValueError):
                if holding in text and isinstance(line := json.loads(text), dict):
                    yield line


def read_log(path: Path, offset: int = 0, mode: str | None = None) -> Iterator[Line]:
    """The lines of one mode, or all."""
    for line in read_json_lines(path, offset, json.dumps(mode).encode() if mode else b""):
        if (
            "mode" in line
            and mode in (None, line["mode"])
            and (type(line.get("step")) is int or line["mode"] not in CURVES)
        ):
            yield line


def metrics_of(line: Line) -> dict[str, float]:
    numbers = {name: value for name, value in line.items() if type(value) in (int, float) and math.isfinite(value)}
    return {name: value for name, value in numbers.items() if name not in ("step", "epoch")}


def evaluations(lines: Iterable[Line]) -> dict[int, dict[str, float]]:
    """By step. That of the untrained model is step 0."""
    return {line["step"]: metrics_of(line) for line in lines if CURVES.get(line["mode"]) == "eval"}


def before_and_after(lines: Iterable[Line]) -> dict[str, tuple[float | None, float | None]]:
    """Of the validation sets. Without any, the mean loss of the first and the last tenth of the logged steps."""
    lines = list(lines)
    if found := evaluations(lines):
        before, after = found.get(0, {}), found[max(found)] if max(found) else {}
        return {name: (before.get(name), after.get(name)) for name in after or before}
    losses = [line["loss"] for line in lines if line["mode"] == "train" and "loss" in metrics_of(line)]
    tenth = max(1, len(losses) // 10)
    return {"training loss": (fmean(losses[:tenth]), fmean(losses[-tenth:]))} if losses else {}


def is_detail(name: str) -> bool:
    """Whether a figure is for the log alone, and not for the terminal."""
    return bool(_DETAILS.search(name))


def format_metric(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.3e}"
