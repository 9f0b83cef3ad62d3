"""Runs a benchmark: Espalier and its peers do the same work, each in a fresh process, and the results are compared.

What loads models takes seconds to import, so each kind of benchmark is imported only when it runs.
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from framework.benchmark.job import (
    ESPALIER,
    LEARNING_RATE,
    PEERS,
    SHAPES,
    TUNED_ALLOCATOR,
    HeadJob,
    Job,
    Measurement,
    Record,
)
from framework.benchmark.measure import run_worker, scratch_folder, worker_environment
from framework.benchmark.options import (
    DEFAULT_DECODER,
    DEFAULT_ENCODER,
    DEFAULT_RERANKER,
    DEFAULT_TEACHER,
    BenchmarkOptions,
)
from framework.benchmark.records import read_classified_texts, read_records
from framework.benchmark.settings import SAMPLES
from framework.benchmark.summary import summarize, summary_table
from framework.core import Tokenizer, UserError, say
from framework.core.runtime.device import has_bf16, pick_runtime

_DEFAULT_BATCH_SIZES = {"dpo": 2, "grpo": 2, "reward": 2, "kto": 4, "reranker": 16, "embedding": 64}
_RANDOM_MODEL_BATCH_SIZE = 16
_DEFAULT_MODELS = {"embedding": DEFAULT_ENCODER, "reranker": DEFAULT_RERANKER}
_LEARNING_RATES = {"grpo": 1e-6, "embedding": 1e-4}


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
    if options.objective == "startup":
        from framework.benchmark.startup import run_startup, startup_table

        startups = run_startup(options.rows)
        return BenchmarkResult(startup_table(startups), startups)
    if options.objective == "memory":
        from framework.benchmark.memory import memory_table, run_memory

        cases = run_memory(device, precision)
        return BenchmarkResult(memory_table(cases), cases)
    if options.objective == "roofline":
        return _roofline(options)
    if options.objective == "kto-head":
        head_job = HeadJob(options.shape, precision, device)
        return _compare(options, f"the KTO head at {head_job.shape}", head_job, [], peers)
    with scratch_folder() as model_folder:
        job = _training_job(options, precision, model_folder)
        records = read_records(job, options.data) if options.data else []
        if options.random:
            from framework.benchmark.synthetic import random_records, write_model

            records = records or random_records(options.random, job.objective, job.batch_size * job.steps)
            tokenizer = _real_tokenizer(options.random) if options.data else None
            write_model(options.random, model_folder, device, tokenizer=tokenizer)
        return _compare(options, _training_title(options, job), job, records, peers)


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


def _training_job(options: BenchmarkOptions, precision: str, random_model_folder: Path) -> Job:
    """Fill in the defaults of a training benchmark, and check what would otherwise fail only in a worker."""
    model = options.model or _DEFAULT_MODELS.get(options.objective, DEFAULT_DECODER)
    default_batch_size = _DEFAULT_BATCH_SIZES.get(options.objective, 8) if options.data else _RANDOM_MODEL_BATCH_SIZE
    batch_size = options.batch_size or default_batch_size
    peer_batch_size = options.peer_batch_size or (None if options.data else 2)
    if options.objective == "kto" and batch_size % 2:
        raise UserError("--batch-size: TRL's KTO takes its rows two at a time at least. Give an even number.")
    if peer_batch_size and batch_size * (SAMPLES if options.objective == "grpo" else 1) % peer_batch_size:
        raise UserError(f"--peer-batch-size: {peer_batch_size} does not divide a step's {batch_size} rows.")
    accuracy_files = None
    if options.data and options.test:
        accuracy_files = options.data, options.test
        for file in accuracy_files:
            read_classified_texts(file)
    return Job(
        objective=options.objective,
        model=str(random_model_folder) if options.random else model,
        batch_size=batch_size,
        steps=options.steps,
        precision=precision,
        device=options.device,
        max_tokens=options.max_tokens,
        sizes=tuple(options.sizes),
        accuracy_files=accuracy_files,
        teacher=options.teacher or DEFAULT_TEACHER if options.objective.startswith("distill") else None,
        lora=options.lora or options.random == "llama-3-8b",
        compile=options.compile or options.device == "cuda",  # It stands for a real run, which a GPU compiles.
        peer_batch_size=peer_batch_size,
        learning_rate=_LEARNING_RATES.get(options.objective, LEARNING_RATE),
    )


def _training_title(options: BenchmarkOptions, job: Job) -> str:
    model = f"a random {options.random}" if options.random else job.model
    adapter = " with LoRA" if job.lora else ""
    data = options.data or "random rows"
    return f"{job.objective} of {model}{adapter} on {data}: {job.steps} steps of {job.batch_size} rows"


def _compare(
    options: BenchmarkOptions, title: str, job: Job | HeadJob, records: list[Record], peers: list[str]
) -> BenchmarkResult:
    """Measure Espalier and then each peer variant, for `options.repeats` rounds."""
    runs: dict[str, list[Measurement]] = {variant: [] for variant in (ESPALIER, *peers)}
    for _ in range(options.repeats):
        for variant, measurements in runs.items():
            measurements.append(_measure_in_worker(job, variant, records))
            say(f"{variant}: {measurements[-1].seconds:.1f} s")
    summary = summarize(runs)
    packages = ["torch", "transformers", PEERS[options.objective].package]
    table = summary_table(f"{title}, {job.precision} on {job.device}", packages, summary)
    return BenchmarkResult(table, {"job": job, "summary": summary, "runs": runs})


def _measure_in_worker(job: Job | HeadJob, variant: str, records: list[Record]) -> Measurement:
    with scratch_folder() as folder:
        (folder / "job.json").write_text(json.dumps(asdict(job)), encoding="utf-8")
        (folder / "rows.json").write_text(json.dumps(records), encoding="utf-8")
        environment = worker_environment(folder) | (TUNED_ALLOCATOR if variant.endswith("-malloc") else {})
        worker = run_worker(variant, "framework.benchmark.worker", [variant, str(folder)], environment)
        for line in worker.stderr.splitlines():
            if variant == ESPALIER and line.startswith("warning:"):  # A fallback to slower code must not go unseen.
                say(line)
        return Measurement(**json.loads((folder / "result.json").read_text(encoding="utf-8")))


def _compare_strategies(options: BenchmarkOptions, variants: list[str]) -> BenchmarkResult:
    batch_size = options.batch_size or _RANDOM_MODEL_BATCH_SIZE
    if batch_size % 2:
        raise UserError("--batch-size: two independent runs get half of it each. Give an even number.")

    from framework.benchmark.scaling import run_scaling, scaling_table

    results = run_scaling(variants, options.steps, batch_size)
    title = f"a random Llama on 2 single-thread processes: {options.steps} timed steps of {batch_size} rows"
    return BenchmarkResult(f"{title}\n\n{scaling_table(results)}", results)
