"""Reads a run's config, log and dropped rows from its work folder."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from framework.core import UserError
from framework.core.log import CURVES, ROLLOUTS, Line, metrics_of, read_json_lines, read_log
from framework.run.choice import last_step, stored_config
from framework.run.exports import RunExports
from framework.run.layout import OUTPUT

MAX_DROPPED_SHOWN = 50
MAX_ROLLOUTS_SHOWN = 4
_TELL_EPISODES_APART = "row", "reward", "completion", "messages"
_TOO_LONG = r"^(at least )?[\d,]+ tokens, more"


class DroppedRows(NamedTuple):
    """The rows that a run left out of its data sets.

    Attributes:
        counts: The number of rows for each data set and kind of reason.
        first: The first lines of `dropped.jsonl`.
    """

    counts: Counter[tuple[str, str]]
    first: list[Line]


@dataclass
class Run:
    """A finished or ongoing run, as its work folder shows it.

    Attributes:
        name: What the report calls it.
        settings: Every value that its config sets, as text, by the dotted key.
        lines: The lines of its log.
    """

    name: str
    path: Path
    settings: dict[str, str]
    lines: list[Line]

    @cached_property
    def start_line(self) -> Line:
        """The line that the run logged when it last started or resumed."""
        return next((line for line in reversed(self.lines) if line["mode"] == "start"), {})

    @property
    def is_finished(self) -> bool:
        if "false" in (self.settings.get("train.export"), self.settings.get("train.export.enabled")):
            return self.last_step >= self.start_line.get("max_iters", 1)
        return self.has_model

    @property
    def has_model(self) -> bool:
        """Whether `output/` holds the run's last model."""
        return RunExports(self.path).step_of(OUTPUT) == last_step(self.path)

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
    def latest_rollouts(self) -> list[Line]:
        files = sorted((self.path / ROLLOUTS).glob("step-*.jsonl"))
        return list(read_json_lines(files[-1])) if files else []

    @cached_property
    def shown_rollouts(self) -> dict[str, list[Line]]:
        """The latest step's episodes with the highest and the lowest reward, and some that a fault ended, by title."""
        lines = self.latest_rollouts
        distinct = {str([line.get(key) for key in _TELL_EPISODES_APART]): line for line in lines}.values()
        ranked = sorted((line for line in distinct if line.get("reward") is not None), key=lambda line: -line["reward"])
        count = min(MAX_ROLLOUTS_SHOWN, (len(ranked) + 1) // 2)
        faulty = [line for line in distinct if line.get("fault")]
        groups = {"Best": ranked[:count], "Worst": ranked[::-1][:count], "Untrained": faulty[:MAX_ROLLOUTS_SHOWN]}
        return {title: group for title, group in groups.items() if group}

    @cached_property
    def dropped(self) -> DroppedRows:
        path = self.path / "dropped.jsonl"
        # Rows that are too long are counted together, whatever their length.
        counts = Counter(
            (str(row.get("dataset")), re.sub(_TOO_LONG, "More tokens", str(row.get("reason"))))
            for row in read_json_lines(path)
        )
        return DroppedRows(counts, list(islice(read_json_lines(path), MAX_DROPPED_SHOWN)))


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """Read each work folder. A run is named after its folder, or by its path if two folders have one name."""
    names = [path.resolve().name for path in paths]
    runs = []
    for path, name in zip(paths, names, strict=True):
        if not (path / "log.jsonl").is_file() or not (path / "config.json").is_file():
            raise UserError(f"'{path}' has no log.jsonl and config.json. Name a run's train.work_dir.")
        settings = dict(_flatten(stored_config(path), ""))
        runs.append(
            Run(name if names.count(name) == 1 else str(path), path, settings, list(read_log(path / "log.jsonl")))
        )
    return runs


def _flatten(section: Mapping[str, object], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
