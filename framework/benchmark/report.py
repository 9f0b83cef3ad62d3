"""From measurements to ratios."""

from collections.abc import Sequence
from importlib.metadata import distributions, version
from statistics import median

from framework.benchmark.job import OURS, Measurement

Summary = dict[str, dict[str, float]]


def summarize(runs: dict[str, list[Measurement]]) -> Summary:
    """Each run is compared with Espalier's run of the same round, so that a machine's drift cancels."""
    summary = {}
    for way, measurements in runs.items():
        rounds = list(zip(runs[OURS], measurements, strict=True))
        summary[way] = {
            "seconds": median(theirs.seconds for theirs in measurements),
            "peak_mib": median(theirs.peak_mib for theirs in measurements),
            "speedup": median(theirs.seconds / ours.seconds for ours, theirs in rounds),
            "memory_ratio": median(ours.peak_mib / theirs.peak_mib for ours, theirs in rounds),
            "loss_difference": max(
                abs(one - other)
                for ours, theirs in rounds
                for one, other in zip(ours.losses, theirs.losses, strict=True)
            ),
        }
        if first_calls := [run.first_call_seconds for run in measurements if run.first_call_seconds is not None]:
            summary[way]["first_call_seconds"] = median(first_calls)
        if later := [share for run in measurements for share in run.utilisations[1:]]:
            summary[way]["utilisation"] = median(later)
        for size in measurements[0].accuracies or {}:
            summary[way][f"accuracy at {size}"] = median((run.accuracies or {})[size] for run in measurements)
    return summary


def table(title: str, packages: Sequence[str], summary: Summary) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in packages if any(distributions(name=name)))
    lines = [
        f"{title} ({versions})",
        "",
        "| Run | Seconds | Peak MiB | Espalier's speed | Espalier's memory | Largest loss difference |",
        "|---|---|---|---|---|---|",
    ]
    for way, row in summary.items():
        ratios = f"{row['speedup']:.2f}x | {row['memory_ratio']:.0%} | {row['loss_difference']:.1e}"
        first = f" (first call {row['first_call_seconds']:.1f})" if "first_call_seconds" in row else ""
        lines.append(
            f"| {way} | {row['seconds']:.2f}{first} | {row['peak_mib']:,.0f} | {'| |' if way == OURS else ratios} |"
        )
    for way, row in summary.items():
        if shown := [
            f"{name} {value:.1%}" for name, value in row.items() if name.startswith(("accuracy", "utilisation"))
        ]:
            lines += ["", f"{way}: {', '.join(shown)}"]
    return "\n".join(lines)
