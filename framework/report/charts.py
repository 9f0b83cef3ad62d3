"""Converts a metric's curves to the coordinates of an SVG line chart."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

WIDTH = 360
HEIGHT = 200
# The edges of the plot area. The axis labels lie outside it.
LEFT = 62
RIGHT = 346
TOP = 10
BOTTOM = 176
# A curve with more points than this is averaged down.
MAX_POINTS = 300
# A curve with no more points than this gets a dot on each.
MAX_DOTS = 40

Curve = Sequence[tuple[float, float]]
"""A metric's history, as pairs of a step and a value."""


class Dot(NamedTuple):
    """A marked point of a curve, with the step and the value that its tooltip shows."""

    run_index: int
    x: float
    y: float
    step: float
    value: float


@dataclass(frozen=True)
class Chart:
    """What the page's template needs to draw one metric. A tick is a coordinate and its label.

    Attributes:
        lines: The `points` attribute of each run's SVG polyline, by the run's index.
        is_averaged: Whether any curve has had too many points to draw them all.
    """

    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[int, str]
    dots: list[Dot]
    is_averaged: bool


def build_chart(title: str, curves: Mapping[int, Curve]) -> Chart:
    """Draw the curves, given by the index of their run, on shared axes."""
    downsampled = {run_index: _downsample(curve) for run_index, curve in curves.items()}
    steps = [step for curve in downsampled.values() for step, _ in curve]
    values = [value for curve in downsampled.values() for _, value in curve]
    last_step = max(*steps, 1)
    step_ticks = [tick for tick in _ticks(0, last_step) if tick <= last_step and tick == round(tick)]
    value_ticks = _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - value_ticks[0]) / (value_ticks[-1] - value_ticks[0]), 1)

    lines = {}
    dots = []
    for run_index, curve in downsampled.items():
        lines[run_index] = " ".join(f"{x(step)},{y(value)}" for step, value in curve)
        if len(curve) <= MAX_DOTS:
            dots += [Dot(run_index, x(step), y(value), step, value) for step, value in curve]
    return Chart(
        title=title,
        x_ticks=[(x(tick), f"{tick:,.0f}") for tick in step_ticks],
        y_ticks=[(y(tick), f"{tick:.5g}") for tick in value_ticks],
        lines=lines,
        dots=dots,
        is_averaged=any(len(curve) > MAX_POINTS for curve in curves.values()),
    )


def _downsample(curve: Curve) -> Curve:
    """Average neighbouring points, so that at most `MAX_POINTS` remain."""
    window_size = math.ceil(len(curve) / MAX_POINTS)
    points = []
    for start in range(0, len(curve), window_size):
        window = curve[start : start + window_size]
        # Values are clamped, since a diverged run's perplexity is near the largest float.
        mean_value = fmean(max(-1e300, min(1e300, value)) for _, value in window)
        points.append((fmean(step for step, _ in window), mean_value))
    return points


def _ticks(low: float, high: float) -> list[float]:
    """Return evenly spaced round values that span the range."""
    if high - low <= max(1e-4 * abs(high), 1e-30):  # A flat curve still needs a range to be drawn in.
        low -= abs(low) / 20 or 1
        high += abs(high) / 20 or 1
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [spacing * multiple for multiple in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]
