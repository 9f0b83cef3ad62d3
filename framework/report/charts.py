"""Lays curves out in a chart's coordinates."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

WIDTH, HEIGHT = 360, 200
LEFT, RIGHT, TOP, BOTTOM = 62, 346, 10, 176
MAX_POINTS = 300
MAX_DOTS = 40
Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[int, str]
    """For each run's number, its points as SVG writes them."""
    dots: list[tuple[int, float, float, float, float]]
    """The run's number, the place, the step and the value."""
    is_averaged: bool


def chart(title: str, curves: Mapping[int, Points]) -> Chart:
    thinned = {number: _thinned(points) for number, points in curves.items()}
    steps, values = zip(*(point for points in thinned.values() for point in points), strict=True)
    last, y_ticks = max(*steps, 1), _ticks(min(values), max(values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    return Chart(
        title,
        [(x(tick), f"{tick:,.0f}") for tick in _ticks(0, last) if tick <= last and tick == round(tick)],
        [(y(tick), f"{tick:.5g}") for tick in y_ticks],
        {number: " ".join(f"{x(step)},{y(value)}" for step, value in points) for number, points in thinned.items()},
        [(n, x(s), y(v), s, v) for n, points in thinned.items() if len(points) <= MAX_DOTS for s, v in points],
        any(len(points) > MAX_POINTS for points in curves.values()),
    )


def _thinned(points: Points) -> Points:
    size = math.ceil(len(points) / MAX_POINTS)
    runs = (points[first : first + size] for first in range(0, len(points), size))
    # Clamped, since a diverged run's perplexity is near the largest float.
    return [(fmean(step for step, _ in run), fmean(max(-1e300, min(1e300, v)) for _, v in run)) for run in runs]


def _ticks(low: float, high: float) -> list[float]:
    """Round values that span the range."""
    if high - low <= max(1e-4 * abs(high), 1e-30):
        low, high = low - (abs(low) / 20 or 1), high + (abs(high) / 20 or 1)
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [gap * number for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
