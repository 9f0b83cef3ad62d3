"""From measurements to ratios."""

from importlib.metadata import version
from statistics import median

from framework.cli.benchmark.job import OURS, Job, Measurement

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
    return summary


def table(job: Job, data: str, summary: Summary) -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    lines = [
        f"{job.objective} of {job.model} on {data}: {job.steps} steps of {job.batch_size} rows, "
        f"{job.precision} on {job.device} ({versions})",
        "",
        "| Run | Seconds | Peak MiB | Espalier's speed | Espalier's memory | Largest loss difference |",
        "|---|---|---|---|---|---|",
    ]
    for way, row in summary.items():
        ratios = f"{row['speedup']:.2f}x | {row['memory_ratio']:.0%} | {row['loss_difference']:.1e}"
        lines.append(f"| {way} | {row['seconds']:.1f} | {row['peak_mib']:,.0f} | {'| |' if way == OURS else ratios} |")
    return "\n".join(lines)
