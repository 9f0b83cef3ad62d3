"""What a work folder says about its run."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from framework.core.config import Config
from framework.core.errors import UserError
from framework.core.log import CURVES, Line, metrics_of, read_json_lines, read_log

MAX_DROPPED_SHOWN = 50


@dataclass
class Run:
    name: str
    path: Path
    cfg: Config
    lines: list[Line]

    @cached_property
    def start(self) -> Line:
        return next((line for line in reversed(self.lines) if line["mode"] == "start"), {})

    @cached_property
    def steps(self) -> list[Line]:
        return [line for line in self.lines if line["mode"] == "train"]

    @property
    def last_step(self) -> int:
        return max((line["step"] for line in self.lines if line["mode"] in ("train", "eval")), default=0)

    @cached_property
    def curves(self) -> dict[tuple[str, str], list[tuple[int, float]]]:
        """By `train` or `eval`, and the figure's name."""
        curves: dict[tuple[str, str], list[tuple[int, float]]] = {}
        for line in self.lines:
            if mode := CURVES.get(line["mode"]):
                for name, value in metrics_of(line).items():
                    curves.setdefault((mode, name), []).append((line["step"], value))
        return curves

    @cached_property
    def settings(self) -> dict[str, str]:
        return dict(_flat(self.cfg.to_dict(), ""))

    @cached_property
    def dropped(self) -> tuple[Counter[tuple[str, str]], list[Line]]:
        """How many rows each data set lost for each kind of reason, and the first of them."""
        counts: Counter[tuple[str, str]] = Counter()
        first: list[Line] = []
        for row in read_json_lines(self.path / "dropped.jsonl"):
            counts[str(row.get("dataset")), re.sub(r"^[\d,]+ tokens, more", "More tokens", str(row.get("reason")))] += 1
            first += [row] * (len(first) < MAX_DROPPED_SHOWN)
        return counts, first


def read_runs(paths: Sequence[Path]) -> list[Run]:
    names = [path.resolve().name for path in paths]
    runs = []
    for path, name in zip(paths, names, strict=True):
        if not (path / "log.jsonl").is_file() or not (path / "config.json").is_file():
            raise UserError(f"'{path}' has no log.jsonl and config.json. Name a run's train.work_dir.")
        cfg, lines = Config.from_file(path / "config.json"), list(read_log(path / "log.jsonl"))
        runs.append(Run(name if names.count(name) == 1 else str(path), path, cfg, lines))
    return runs


def _flat(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
