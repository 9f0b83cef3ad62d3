"""`espalier benchmark wide` times each feature on a small and a large input, beside its peer."""

from collections.abc import Sequence
from dataclasses import replace

from framework.benchmark.features import FEATURES, numbered
from framework.benchmark.job import ESPALIER, TUNED, Job, Record
from framework.benchmark.measure import measure_in_turns
from framework.benchmark.options import BenchmarkOptions
from framework.benchmark.records import read_pairs
from framework.benchmark.summary import markdown_table, summarize

WideResults = dict[str, dict[str, dict[str, dict[str, float]]]]
"""The `Summary` of each feature at each size."""


def run_wide(options: BenchmarkOptions, tunings: Sequence[str], precision: str) -> WideResults:
    """Measure the features that `options` choose. Each peer runs once for each of the `tunings`."""
    assert options.data is not None
    pairs = read_pairs(options.data)
    results: WideResults = {}
    for name in options.only or FEATURES:
        feature = FEATURES[name]
        results[name] = {}
        for size in (feature.small, feature.large):
            job = replace(
                options.job(name, precision, size.rows),
                steps=size.steps,
                lora=size.lora,
                peer_batch_size=options.peer_batch_size or feature.peer_batch_size,
            )
            variants = [ESPALIER, *(f"{feature.peer}-{tuning}" for tuning in tunings or [TUNED])]
            runs = measure_in_turns(job, variants, _records(name, job, pairs), options.repeats)
            results[name][str(size)] = summarize(runs)
    return results


def _records(name: str, job: Job, pairs: Sequence[Record]) -> list[Record]:
    count = job.batch_size * job.steps
    enough = numbered(pairs, max(count, len(pairs)))
    return [FEATURES[name].record(enough, index) for index in range(count)]


def wide_table(results: WideResults) -> str:
    """Format the results as Markdown, with the fastest of each row's peers."""
    rows = []
    for name, sizes in results.items():
        for size, summary in sizes.items():
            own = summary[ESPALIER]
            variant = min((one for one in summary if one != ESPALIER), key=lambda one: summary[one]["speedup"])
            peer = summary[variant]
            difference = f"{peer['loss_difference']:.0e}" if "loss_difference" in peer else "-"
            times = f"{own['seconds']:.2f}", variant, f"{peer['seconds']:.2f}"
            rows.append([name, size, *times, f"{peer['speedup']:.2f}x", f"{peer['memory_ratio']:.0%}", difference])
    headings = "Feature", "Input", "Seconds", "Peer", "Its seconds", "Speed-up", "Memory ratio", "Largest difference"
    return markdown_table(headings, rows)
