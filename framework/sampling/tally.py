"""Adds up what has been sampled, in JSON values whose size does not grow with the rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from framework.sampling.attempt import Attempt
from framework.sampling.passing import pass_at


@dataclass
class Tally:
    """The sums from which the summary is made. They are saved with a partial output.

    Attributes:
        rows: The rows that are done.
        completions: Their completions.
        faulted: The completions that a tool, an environment or a judge has failed.
        written: The lines of the output.
        left_out: The rows that gave no line, by reason.
        sums: The sum of each logged value, and the number of completions that have one.
        outcomes: The number of rows for each "judged/passed", which count a row's completions.
        fewest_samples: The fewest completions that any row has, which is the greatest k of pass@k.
        remarks: The number of given replies to which each remark applies.
    """

    rows: int = 0
    completions: int = 0
    faulted: int = 0
    written: int = 0
    left_out: dict[str, int] = field(default_factory=dict)
    sums: dict[str, list[float]] = field(default_factory=dict)
    outcomes: dict[str, int] = field(default_factory=dict)
    fewest_samples: int = 0
    remarks: dict[str, int] = field(default_factory=dict)

    def add(self, group: Sequence[Attempt]) -> None:
        """Count the completions of one row."""
        self.rows += 1
        self.completions += len(group)
        self.faulted += sum(attempt.fault is not None for attempt in group)
        self.fewest_samples = min(self.fewest_samples or len(group), len(group))
        for attempt in group:
            for name, value in attempt.values.items():
                self._add_value(name, value)
        self._add_value("no_signal_share", len({one.reward for one in group} - {None}) < 2)
        verdicts = [attempt.has_passed for attempt in group if attempt.has_passed is not None]
        count(self.outcomes, f"{len(verdicts)}/{sum(verdicts)}")

    def summary(self) -> dict[str, object]:
        """Return the means, pass@k and the counts."""
        means = {name: self.mean(name) for name in self.sums}
        passes = {f"pass@{k}": self._pass_at(k) for k in range(1, self.fewest_samples + 1)}
        counts = {"rows": self.rows, "completions": self.completions, "faulted": self.faulted, "written": self.written}
        return {"reward": means["reward"], **passes, **means, **counts, "left_out": self.left_out}

    def mean(self, name: str) -> float | None:
        """Return the mean of a logged value, or None if no completion has one."""
        total, number = self.sums[name]
        return total / number if number else None

    def _add_value(self, name: str, value: float) -> None:
        sums = self.sums.setdefault(name, [0.0, 0])
        if not math.isnan(value):
            sums[0] += value
            sums[1] += 1

    def _pass_at(self, k: int) -> float | None:
        """Return the mean over the rows that have `k` judged completions, which are all rows unless some failed."""
        total = 0.0
        row_count = 0
        for outcome, rows in self.outcomes.items():
            judged, passed = map(int, outcome.split("/"))
            if judged >= k:
                total += rows * pass_at(k, judged, passed)
                row_count += rows
        return total / row_count if row_count else None


def count(counts: dict[str, int], name: str) -> None:
    """Add 1 to the count of `name`."""
    counts[name] = counts.get(name, 0) + 1
