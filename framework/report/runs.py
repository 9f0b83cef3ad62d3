"""Reads a run's config, log and dropped rows from its work folder."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from framework.config import Config
from framework.core.errors import UserError
from framework.core.log import CURVES, ROLLOUTS, Line, metrics_of, read_json_lines, read_log

MAX_DROPPED_SHOWN = 50
MAX_ROLLOUTS_SHOWN = 4


class DroppedRows(NamedTuple):
    """The rows that a run left out of its data sets."""

    counts: Counter[tuple[str, str]]
    """The number of rows for each data set and kind of reason."""
    first: list[Line]
    """The first lines of `dropped.jsonl`."""


@dataclass
class Run:
    """A finished or ongoing run, with the name that the report gives it and the lines of its log."""

    name: str
    path: Path
    cfg: Config
    lines: list[Line]

    @cached_property
    def start_line(self) -> Line:
        """The line that the run logged when it last started or resumed."""
        return next((line for line in reversed(self.lines) if line["mode"] == "start"), {})

    @cached_property
    def train_lines(self) -> list[Line]:
        return [line for line in self.lines if line["mode"] == "train"]

    @property
    def is_finished(self) -> bool:
        if self.cfg.safe_get("train.export") is False:
            return self.last_step >= self.start_line.get("max_iters", 1)
        return self.has_model

    @property
    def has_model(self) -> bool:
        return (self.path / "output").is_dir()

    @property
    def last_step(self) -> int:
        return max((line["step"] for line in self.lines if line["mode"] in ("train", "eval")), default=0)

    @cached_property
    def curves(self) -> dict[tuple[str, str], list[tuple[int, float]]]:
        """The pairs of a step and a value for each metric, by its mode (`train` or `eval`) and its name."""
        curves: dict[tuple[str, str], list[tuple[int, float]]] = {}
        for line in self.lines:
            if mode := CURVES.get(line["mode"]):
                for name, value in metrics_of(line).items():
                    curves.setdefault((mode, name), []).append((line["step"], value))
        return curves

    @cached_property
    def settings(self) -> dict[str, str]:
        """Every value that the config sets, as text, by its dotted key."""
        return dict(_flatten(self.cfg.to_dict(), ""))

    @cached_property
    def extreme_rollouts(self) -> dict[str, list[Line]]:
        """The completions with the highest and the lowest reward in the latest step, if the run samples any."""
        files = sorted((self.path / ROLLOUTS).glob("step-*.jsonl"))
        lines = [line for line in read_json_lines(files[-1]) if line.get("reward") is not None] if files else []
        distinct = {(line.get("row"), str(line.get("completion_ids")), line["reward"]): line for line in lines}.values()
        ranked = sorted(distinct, key=lambda line: -line["reward"])
        count = min(MAX_ROLLOUTS_SHOWN, (len(ranked) + 1) // 2)
        return {"Best": ranked[:count], "Worst": ranked[::-1][:count]} if ranked else {}

    @cached_property
    def dropped(self) -> DroppedRows:
        counts: Counter[tuple[str, str]] = Counter()
        first: list[Line] = []
        for row in read_json_lines(self.path / "dropped.jsonl"):
            # Rows that are too long are counted together, whatever their length.
            reason = re.sub(r"^(at least )?[\d,]+ tokens, more", "More tokens", str(row.get("reason")))
            counts[str(row.get("dataset")), reason] += 1
            if len(first) < MAX_DROPPED_SHOWN:
                first.append(row)
        return DroppedRows(counts, first)


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Read each work folder. A run is named after its folder, or by its path if two folders have one name."""
    names = [path.resolve().name for path in paths]
    runs = []
    for path, name in zip(paths, names, strict=True):
        if not (path / "log.jsonl").is_file() or not (path / "config.json").is_file():
            raise UserError(f"'{path}' has no log.jsonl and config.json. Name a run's train.work_dir.")
        cfg = Config.from_file(path / "config.json")
        lines = list(read_log(path / "log.jsonl"))
        runs.append(Run(name if names.count(name) == 1 else str(path), path, cfg, lines))
    return runs


def _flatten(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
