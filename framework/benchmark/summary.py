"""Turns the measurements of several variants into ratios, and formats them as a table."""

from collections.abc import Sequence
from importlib.metadata import distributions, version
from statistics import median

from framework.benchmark.job import ESPALIER, Measurement

Summary = dict[str, dict[str, float]]
"""The statistics of each variant, by name."""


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
    else:
        statistics["loss_difference"] = max(
            abs(espalier_loss - loss)
            for espalier, run in rounds
            for espalier_loss, loss in zip(espalier.losses, run.losses, strict=True)
        )
    if first_calls := [run.first_call_seconds for run in runs if run.first_call_seconds is not None]:
        statistics["first_call_seconds"] = median(first_calls)
    if compile_seconds := median(run.compile_seconds for run in runs):
        statistics["compile_seconds"] = compile_seconds
    if after_first_step := [utilisation for run in runs for utilisation in run.utilisations[1:]]:
        statistics["utilisation"] = median(after_first_step)
    for size in runs[0].accuracies or {}:
        statistics[f"accuracy at {size}"] = median((run.accuracies or {})[size] for run in runs)
    return statistics


def _seconds_per_unit(run: Measurement) -> float:
    return run.seconds / (run.sampled_tokens or 1)


def summary_table(title: str, packages: Sequence[str], summary: Summary) -> str:
    """Format `summary` as Markdown, under a title that gives the versions of those `packages` that are installed."""
    versions = ", ".join(f"{name} {version(name)}" for name in packages if any(distributions(name=name)))
    lines = [
        f"{title} ({versions})",
        "",
        "| Run | Seconds | Peak MiB | Speed-up | Memory ratio | Largest loss difference |",
        "|---|---|---|---|---|---|",
    ]
    for variant, stats in summary.items():
        seconds = f"{stats['seconds']:.2f}"
        if "first_call_seconds" in stats:
            seconds += f" (first call {stats['first_call_seconds']:.1f})"
        if "compile_seconds" in stats:
            seconds += f" (and {stats['compile_seconds']:.0f} to compile)"
        if "sampled_tokens" in stats:
            seconds += f" (for {stats['sampled_tokens']:,.0f} sampled tokens)"
        if variant == ESPALIER:
            ratios = "| |"
        else:
            difference = f"{stats['loss_difference']:.1e}" if "loss_difference" in stats else "-"
            ratios = f"{stats['speedup']:.2f}x | {stats['memory_ratio']:.0%} | {difference}"
        lines.append(f"| {variant} | {seconds} | {stats['peak_mib']:,.0f} | {ratios} |")
    for variant, stats in summary.items():
        notes = [f"{name} {value:.1%}" for name, value in stats.items() if name.startswith(("accuracy", "utilisation"))]
        if notes:
            lines += ["", f"{variant}: {', '.join(notes)}"]
    return "\n".join(lines)
