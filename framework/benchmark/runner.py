"""Runs a benchmark: Espalier and its peers do the same work, each in a fresh process, and the results are compared.

What loads models takes seconds to import, so each kind of benchmark is imported only when it runs.
"""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from framework.benchmark.episodes import write_brief_model
from framework.benchmark.job import ESPALIER, PEERS, SHAPES, HeadJob, Job, Record
from framework.benchmark.measure import measure_in_turns, scratch_folder
from framework.benchmark.options import DEFAULT_DECODER, BenchmarkOptions
from framework.benchmark.records import read_classified_texts, read_records
from framework.benchmark.settings import check_peer_batch_size
from framework.benchmark.summary import summarize, summary_table, with_versions
from framework.benchmark.wide import run_wide, wide_table
from framework.core import Tokenizer, UserError
from framework.core.runtime.device import has_bf16, pick_runtime

_DEFAULT_BATCH_SIZES = {
    **dict.fromkeys(("dpo", "grpo", "episodes", "reward"), 2),
    "kto": 4,
    "reranker": 16,
    "classification": 32,
    "embedding": 64,
}
_RANDOM_MODEL_BATCH_SIZE = 16


@dataclass(frozen=True)
class BenchmarkResult:
    """The outcome of a benchmark, as a Markdown table and as the measurements behind it."""

    table: str
    measurements: dict[str, Any]

    def to_json(self) -> str:
        """Return the measurements as indented JSON."""
        return json.dumps(self.measurements, default=asdict, indent=2)


def run_benchmark(options: BenchmarkOptions) -> BenchmarkResult:
    """Run the benchmark that `options` describe, reporting progress on stderr, and return its results."""
    device = pick_runtime(options.device, "fp32").device.type
    precision = options.precision or ("bf16" if device != "cpu" and has_bf16(device) else "fp32")
    options = replace(options, device=device)
    peers = options.peer_variants()

    if options.objective == "parallel":
        return _compare_strategies(options, peers)
    if options.objective == "wide":
        results = run_wide(options, peers, precision)
        packages = ["torch", "transformers", "trl", "sentence-transformers"]
        title = with_versions(f"each feature on {options.data}, {precision} on {device}", packages)
        return BenchmarkResult(f"{title}\n\n{wide_table(results)}", results)
    if options.objective == "images":
        from framework.benchmark.images import images_report, run_images

        comparisons = run_images(options, peers, precision)
        return BenchmarkResult(images_report(options, comparisons), comparisons)
    if options.objective == "startup":
        from framework.benchmark.startup import run_startup, startup_table

        startups = run_startup(options.rows)
        return BenchmarkResult(startup_table(startups), startups)
    if options.objective == "memory":
        from framework.benchmark.memory import memory_table, run_memory

        cases = run_memory(device, precision)
        return BenchmarkResult(memory_table(cases), cases)
    if options.objective == "sparse":
        from framework.benchmark.sparse import run_sparse, sparse_table

        passes = run_sparse(pick_runtime(device, precision), options.repeats)
        return BenchmarkResult(sparse_table(passes), {"cases": passes})
    if options.objective == "roofline":
        return _roofline(options)
    if options.objective == "kto-head":
        head_job = HeadJob(options.shape, precision, device)
        return _compare(options, f"the KTO head at {head_job.shape}", head_job, [], peers)
    with scratch_folder() as model_folder:
        job = _training_job(options, precision)
        title = _training_title(options, job)
        records = read_records(job, options.data) if options.data else []
        if options.random:
            from framework.benchmark.synthetic import random_records, write_model

            records = records or random_records(options.random, job.objective, job.batch_size * job.steps)
            tokenizer = _real_tokenizer(options.random) if options.data else None
            write_model(options.random, model_folder, device, tokenizer=tokenizer)
            job = replace(job, model=str(model_folder))
        elif job.objective == "episodes":
            write_brief_model(job.model, model_folder)
            job = replace(job, model=str(model_folder))
        return _compare(options, title, job, records, peers)


def _roofline(options: BenchmarkOptions) -> BenchmarkResult:
    from framework.benchmark.roofline import DEFAULT_SHAPE, DEFAULT_TOKENS, roofline_table, run_roofline

    shape = options.random or DEFAULT_SHAPE
    tokens = options.max_tokens or DEFAULT_TOKENS
    precision = options.precision or "bf16"
    counts = run_roofline(shape, tokens, precision)
    title = f"an estimate for one layer of {shape}, forward and backward on {tokens:,} tokens in {precision}"
    return BenchmarkResult(f"{title}\n\n{roofline_table(counts, tokens)}", counts)


def _real_tokenizer(shape: str) -> Tokenizer:
    """Return the default model's tokenizer, with which a random model reads real text."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_DECODER)
    if len(tokenizer) > SHAPES[shape]["vocab_size"]:
        raise UserError(f"--random: the vocabulary of {shape} is too small for real text. Remove the data file.")
    return tokenizer


def _training_job(options: BenchmarkOptions, precision: str) -> Job:
    """Fill in the defaults of a training benchmark, and check what would otherwise fail only in a worker."""
    default_batch_size = _DEFAULT_BATCH_SIZES.get(options.objective, 8) if options.data else _RANDOM_MODEL_BATCH_SIZE
    batch_size = options.batch_size or default_batch_size
    peer_batch_size = options.peer_batch_size or (None if options.data else 2)
    if options.objective == "kto" and batch_size % 2:
        raise UserError("--batch-size: TRL's KTO takes its rows two at a time at least. Give an even number.")
    check_peer_batch_size(options.objective, batch_size, peer_batch_size)
    accuracy_files = None
    if options.data and options.test:
        accuracy_files = options.data, options.test
        for file in accuracy_files:
            read_classified_texts(file)
    job = options.job(options.objective, precision, batch_size)
    return replace(job, accuracy_files=accuracy_files, peer_batch_size=peer_batch_size)


def _training_title(options: BenchmarkOptions, job: Job) -> str:
    model = f"a random {options.random}" if options.random else job.model
    adapter = " with LoRA" if job.lora else ""
    data = options.data or "random rows"
    return f"{job.objective} of {model}{adapter} on {data}: {job.steps} steps of {job.batch_size} rows"


def _compare(
    options: BenchmarkOptions, title: str, job: Job | HeadJob, records: list[Record], peers: list[str]
) -> BenchmarkResult:
    """Measure Espalier and then each peer variant, for `options.repeats` rounds."""
    runs = measure_in_turns(job, [ESPALIER, *peers], records, options.repeats)
    summary = summarize(runs)
    packages = ["torch", "transformers", PEERS[options.objective].package]
    table = summary_table(f"{title}, {job.precision} on {job.device}", packages, summary)
    return BenchmarkResult(table, {"job": job, "summary": summary, "runs": runs})


def _compare_strategies(options: BenchmarkOptions, variants: list[str]) -> BenchmarkResult:
    batch_size = options.batch_size or _RANDOM_MODEL_BATCH_SIZE
    if batch_size % 2:
        raise UserError("--batch-size: two independent runs get half of it each. Give an even number.")

    from framework.benchmark.scaling import run_scaling, scaling_table

    results = run_scaling(variants, options.step_count, batch_size)
    title = f"a random Llama on 2 single-thread processes: {options.step_count} timed steps of {batch_size} rows"
    return BenchmarkResult(f"{title}\n\n{scaling_table(results)}", results)
