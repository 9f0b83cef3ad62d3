"""Turns the measurements of several variants into ratios, and formats them as a table."""

from collections.abc import Iterable, Sequence
from importlib.metadata import distributions, version
from statistics import median

from framework.benchmark.job import ESPALIER, Measurement

Summary = dict[str, dict[str, float]]
"""The statistics of each variant, by name."""
_TIME_CELL = {
    "seconds": "{:.2f}",
    "first_call_seconds": " (first call {:.1f})",
    "startup_seconds": " (after {:.1f} to start)",
    "compile_seconds": " (and {:.0f} to compile)",
    "sampled_tokens": " (for {:,.0f} sampled tokens)",
}


def summarize(runs: dict[str, list[Measurement]]) -> Summary:
    """Return each variant's medians over the rounds, and its ratios to Espalier.

    A run is compared with Espalier's run of the same round, so that any drift in the machine's speed cancels.
    """
    return {variant: _statistics(measurements, runs[ESPALIER]) for variant, measurements in runs.items()}


def _statistics(runs: list[Measurement], espalier_runs: list[Measurement]) -> dict[str, float]:
    rounds = list(zip(espalier_runs, runs, strict=True))
    statistics = {
        "seconds": median(run.seconds for run in runs),
        "peak_mib": median(run.peak_mib for run in runs),
        "speedup": median(_seconds_per_unit(run) / _seconds_per_unit(espalier) for espalier, run in rounds),
        "memory_ratio": median(espalier.peak_mib / run.peak_mib for espalier, run in rounds),
    }
    if runs[0].sampled_tokens:
        statistics["sampled_tokens"] = median(run.sampled_tokens or 0 for run in runs)
    elif runs[0].losses and espalier_runs[0].losses:
        statistics["loss_difference"] = max(
            abs(espalier_loss - loss)
            for espalier, run in rounds
            for espalier_loss, loss in zip(espalier.losses, run.losses, strict=True)
        )
    if compile_seconds := median(run.compile_seconds for run in runs):
        statistics["compile_seconds"] = compile_seconds
    if startup_seconds := median(run.startup_seconds for run in runs):
        statistics["startup_seconds"] = startup_seconds
    optional = {
        "first_call_seconds": [run.first_call_seconds for run in runs if run.first_call_seconds is not None],
        "utilisation": [utilisation for run in runs for utilisation in run.utilisations[1:]],
        **{name: [(run.accuracies or {})[name] for run in runs] for name in runs[0].accuracies or {}},
    }
    return statistics | {name: median(values) for name, values in optional.items() if values}


def _seconds_per_unit(run: Measurement) -> float:
    return run.seconds / (run.sampled_tokens or 1)


def summary_table(title: str, packages: Sequence[str], summary: Summary) -> str:
    """Format `summary` as Markdown, under a title that gives the versions of those `packages` that are installed."""
    return f"{with_versions(title, packages)}\n\n{variants_table(summary)}"


def variants_table(summary: Summary) -> str:
    """Format `summary` as Markdown, with a row for each variant."""
    rows = []
    remarks = []
    for variant, stats in summary.items():
        seconds = "".join(pattern.format(stats[key]) for key, pattern in _TIME_CELL.items() if key in stats)
        ratios = ["", "", ""]
        if variant != ESPALIER:
            difference = f"{stats['loss_difference']:.1e}" if "loss_difference" in stats else "-"
            ratios = [f"{stats['speedup']:.2f}x", f"{stats['memory_ratio']:.0%}", difference]
        rows.append([variant, seconds, f"{stats['peak_mib']:,.0f}", *ratios])
        notes = [f"{name} {value:.1%}" for name, value in stats.items() if name.startswith(("accuracy", "utilisation"))]
        if notes:
            remarks.append(f"{variant}: {', '.join(notes)}")
    table = markdown_table(["Run", "Seconds", "Peak MiB", "Speed-up", "Memory ratio", "Largest loss difference"], rows)
    return "\n\n".join([table, *remarks])


def with_versions(title: str, packages: Sequence[str]) -> str:
    """Add to a title the versions of those `packages` that are installed."""
    versions = ", ".join(f"{name} {version(name)}" for name in dict.fromkeys(packages) if any(distributions(name=name)))
    return f"{title} ({versions})"


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table, given the text of each cell."""
    heading, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *rows))
    return "\n".join([heading, "|---" * len(headings) + "|", *body])
