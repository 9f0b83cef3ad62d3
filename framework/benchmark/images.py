"""`espalier benchmark images` times SFT, DPO and GRPO on images from cold caches, and a second epoch of DPO."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from framework.benchmark.features import Size
from framework.benchmark.image_records import random_image_rows, read_image_rows, records_for
from framework.benchmark.job import ESPALIER, IMAGE_BATCH_SIZES, Job, Measurement
from framework.benchmark.measure import measure_in_turns, scratch_folder
from framework.benchmark.options import DEFAULT_IMAGE_MODEL, BenchmarkOptions
from framework.benchmark.settings import check_peer_batch_size
from framework.benchmark.summary import Summary, summarize, variants_table, with_versions
from framework.benchmark.wide import wide_table
from framework.core import say

_ONE_TILE = {"do_image_splitting": False}


@dataclass(frozen=True)
class Comparison:
    """The summary of one epoch of a job, and the measurements of the whole job."""

    job: Job
    summary: Summary
    runs: dict[str, list[Measurement]]


def run_images(options: BenchmarkOptions, peers: Sequence[str], precision: str) -> dict[str, Comparison]:
    """Measure the objectives that `options` choose, and return a comparison for each epoch of each."""
    jobs = [_job(options, objective, precision) for objective in options.only or IMAGE_BATCH_SIZES]
    count = max(job.batch_size * job.steps for job in jobs)
    comparisons = {}
    with scratch_folder() as folder:
        rows = read_image_rows(options.data, count, folder) if options.data else random_image_rows(count, folder)
        for job in jobs:
            say(f"measuring {job.objective}")
            records = records_for(job.objective, rows[: job.batch_size * job.steps])
            runs = measure_in_turns(job, [ESPALIER, *peers], records, options.repeats)
            for epoch in range(job.epochs):
                name = f"{job.objective}, epoch {epoch + 1}" if epoch else job.objective
                comparisons[name] = Comparison(job, summarize_epoch(job, runs, epoch), runs)
    return comparisons


def summarize_epoch(job: Job, runs: Mapping[str, list[Measurement]], epoch: int) -> Summary:
    """Summarize one epoch, from 0. GRPO's ratio is not per sampled token, since most of its work is on the prompts."""

    def of_epoch(run: Measurement) -> Measurement:
        losses = [] if run.sampled_tokens else run.losses[epoch * job.steps : (epoch + 1) * job.steps]
        if epoch:
            return Measurement(run.epoch_seconds[epoch], run.peak_mib, losses)
        return replace(run, seconds=run.epoch_seconds[0], losses=losses, sampled_tokens=None)

    summary = summarize({variant: list(map(of_epoch, rounds)) for variant, rounds in runs.items()})
    for variant, rounds in runs.items():
        if rounds[0].sampled_tokens:
            summary[variant]["sampled_tokens"] = median(run.sampled_tokens or 0 for run in rounds)
    return summary


def images_report(options: BenchmarkOptions, comparisons: Mapping[str, Comparison]) -> str:
    """Format as Markdown every variant of each comparison, and then the fastest peer of each."""
    job = next(iter(comparisons.values())).job
    title = (
        f"{job.model} on {options.data or 'random images'}, with {'trained' if job.train_towers else 'frozen'} towers "
        f"and the processor's options {json.dumps(job.image_options)}, {job.precision} on {job.device}"
    )
    sections = [with_versions(title, ["torch", "transformers", "trl"])]
    results = {}
    for name, comparison in comparisons.items():
        size = str(Size(comparison.job.batch_size, comparison.job.steps, comparison.job.lora))
        sections += [f"{name}: {size}", variants_table(comparison.summary)]
        if len(comparison.summary) > 1:
            results[name] = {size: comparison.summary}
    if results:
        sections += ["Against the fastest peer:", wide_table(results)]
    return "\n\n".join(sections)


def _job(options: BenchmarkOptions, objective: str, precision: str) -> Job:
    batch_size = options.batch_size or IMAGE_BATCH_SIZES[objective]
    check_peer_batch_size(objective, batch_size, options.peer_batch_size)
    model = options.model or DEFAULT_IMAGE_MODEL
    default_options = _ONE_TILE if model == DEFAULT_IMAGE_MODEL else {}
    return replace(
        options.job(objective, precision, batch_size),
        model=model,
        epochs=2 if objective == "dpo" else 1,
        peer_batch_size=options.peer_batch_size,
        image_options=default_options if options.image_options is None else options.image_options,
        train_towers=options.train_towers,
    )
