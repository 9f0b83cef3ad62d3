"""Describes one comparison of this machine with the reference, and judges what it measures."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from framework.core.console import recorded_warnings

GROUPS = (
    "attention",
    "head",
    "precision",
    "objective",
    "experts",
    "recurrent",
    "sampling",
    "compile",
    "memory",
    "strategy",
)
Status = Literal["pass", "FAIL", "skip"]
# The row of a missing package says so itself.
_HARMLESS_WARNINGS = ("flash-linear-attention is not installed",)


@dataclass(frozen=True)
class Measurement:
    """What a check found when it ran to its end.

    Attributes:
        path: The kernels that ran.
        errors: The distance of each output and gradient from the reference, relative to the reference's norm.
        tolerance: The largest error that passes.
        tokens_per_second: The speed of a forward and backward pass, if the check has one.
        problems: What else is wrong, such as a fallback to a slower path.
    """

    path: str
    errors: Mapping[str, float]
    tolerance: float
    tokens_per_second: float | None
    problems: Sequence[str] = ()


@dataclass(frozen=True)
class Result:
    """One row of the table. `note` says why it failed or was skipped, and `details` holds a traceback or the output."""

    group: str
    name: str
    status: Status
    path: str | None = None
    error: float | None = None
    tolerance: float | None = None
    tokens_per_second: float | None = None
    note: str | None = None
    details: str | None = None


@dataclass(frozen=True)
class Check:
    """One comparison with the reference.

    Attributes:
        group: One of `GROUPS`.
        name: What it covers.
        measure: Runs it. It is pickled, to reach the processes that do that.
        obstacle: Why it cannot run on this machine, if it cannot.
        processes: The number of ranks that run it together.
    """

    group: str
    name: str
    measure: Callable[[], Measurement]
    obstacle: str | None = None
    processes: int = 1

    def run(self) -> Result:
        """Run it in this process. A warning fails it, as every fallback gives one. An exception gives `details`."""
        try:
            with recorded_warnings() as warnings:
                found = self.measure()
        except Exception as error:  # Compilers, drivers and kernels fail in any number of ways.
            summary = traceback.format_exception_only(error)[0].splitlines()[0]
            return Result(self.group, self.name, "FAIL", note=summary, details=traceback.format_exc())
        # The comparisons are written so that a NaN is the worst, and fails.
        worst, distance = max(found.errors.items(), key=lambda item: (not item[1] <= found.tolerance, item[1]))
        problems = [] if distance <= found.tolerance else [f"{worst} differs from the reference by {distance:.2%}"]
        problems += [warning.rstrip(".") for warning in warnings if not warning.startswith(_HARMLESS_WARNINGS)]
        note = "; ".join(dict.fromkeys([*problems, *found.problems])) or None
        status: Status = "FAIL" if note else "pass"
        finite = distance if distance < float("inf") else None  # JSON has no NaN.
        return Result(self.group, self.name, status, found.path, finite, found.tolerance, found.tokens_per_second, note)
