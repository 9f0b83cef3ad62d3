"""Does the same work with Espalier and with its peers, each run in a fresh process, and reports the ratios."""

import argparse
import dataclasses
import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from framework.benchmark.job import OURS, PEERS, PLAIN, SHAPES, TUNED_ALLOCATOR, HeadJob, Job, Measurement
from framework.benchmark.report import summarize, table
from framework.cli.arguments import count
from framework.core.console import say
from framework.core.errors import TrainingError, UserError

_BATCH_SIZES = {"dpo": 2, "kto": 4, "sft": 8, "embedding": 64}
_DECODER, _ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("objective", choices=list(PEERS))
    parser.add_argument("data", nargs="?", help="a data file; its first rows are used. Only the trainers take one")
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--model", help=f"default: {_DECODER}, or {_ENCODER} for embedding")
    models.add_argument(
        "--random", choices=list(SHAPES), help="random weights of this shape and random rows; no network"
    )
    parser.add_argument("--lora", action="store_true", help="rank 16 on all linear layers; always on for llama-3-8b")
    parser.add_argument("--compile", action="store_true", help="Espalier's train.compile")
    parser.add_argument("--batch-size", type=count, help="rows a step (dpo 2, kto 4, sft 8, embedding 64, others 16)")
    parser.add_argument("--peer-batch-size", type=count, help="rows per micro-batch of transformers and trl-liger")
    parser.add_argument("--max-tokens", type=count, help="Espalier's tokens per micro-batch (default: auto)")
    parser.add_argument("--sizes", type=count, nargs="+", default=[384, 64, 16], help="of embedding's vectors")
    parser.add_argument("--test", metavar="FILE", help="embedding: classify these texts by their nearest in the data")
    parser.add_argument("--steps", type=count, default=8, help="default: %(default)s")
    parser.add_argument(
        "--shape", type=count, nargs=4, default=[8, 256, 576, 49152], metavar=tuple("BTHV"), help="of kto-head"
    )
    parser.add_argument("--rows", type=count, nargs="+", default=[100_000, 1_000_000], help="of startup's files")
    parser.add_argument("--repeats", type=count, default=1, help="rounds of alternating runs; medians are reported")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: bf16 on a GPU, else fp32")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    ways = list(dict.fromkeys(way for peer in PEERS.values() for way in peer.ways))
    parser.add_argument("--peers", nargs="*", choices=ways, help="the ways to compare with; see docs/benchmarks.md")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement to this file")


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)

    from framework.core.runtime.device import pick_runtime

    arguments.device = pick_runtime(arguments.device, "fp32").device.type
    arguments.precision = arguments.precision or ("fp32" if arguments.device == "cpu" else "bf16")
    peers = _peers(arguments)
    if arguments.objective == "parallel":
        _run_parallel(arguments, peers)
    elif arguments.objective == "startup":
        from framework.benchmark.startup import run_startup, startup_table

        print(startup_table(results := run_startup(arguments.rows)))
        _write_json(arguments, results)
    elif arguments.objective == "kto-head":
        head = HeadJob(tuple(arguments.shape), arguments.precision, arguments.device)
        _compare(arguments, f"the KTO head at {head.shape}", head, [], peers)
    else:
        with tempfile.TemporaryDirectory(prefix="espalier-benchmark-") as folder:
            job, rows = _training_job(arguments, Path(folder))
            what = f"a random {arguments.random}" if arguments.random else job.model
            title = f"{job.objective} of {what}{' with LoRA' * job.lora} on {arguments.data or 'random rows'}"
            _compare(arguments, f"{title}: {job.steps} steps of {job.batch_size} rows", job, rows, peers)


def _check(arguments: argparse.Namespace) -> None:
    if arguments.json and not arguments.json.parent.is_dir():
        raise UserError(f"--json: there is no folder '{arguments.json.parent}'. Create it first.")
    takers = {"test": ("embedding",), **dict.fromkeys(("random", "lora", "peer_batch_size"), ("sft", "dpo", "kto"))}
    for option, objectives in takers.items():
        if getattr(arguments, option) and arguments.objective not in objectives:
            raise UserError(f"--{option.replace('_', '-')} is for {', '.join(objectives)}. Remove it.")
    needs_data = arguments.objective in _BATCH_SIZES and not arguments.random
    if needs_data != (arguments.data is not None):
        raise UserError(
            "name a data file after the objective." if needs_data else "this takes no data file. Remove it."
        )


def _training_job(arguments: argparse.Namespace, folder: Path) -> tuple[Job, list[dict[str, Any]]]:
    from framework.benchmark.rows import classed_texts, common_rows
    from framework.benchmark.synthetic import random_rows, write_model

    objective, shape = arguments.objective, arguments.random
    job = Job(
        objective,
        str(folder) if shape else arguments.model or (_ENCODER if objective == "embedding" else _DECODER),
        arguments.batch_size or (16 if shape else _BATCH_SIZES[objective]),
        arguments.steps,
        arguments.precision,
        arguments.device,
        arguments.max_tokens,
        tuple(arguments.sizes),
        accuracy_files=(arguments.data, arguments.test) if arguments.test else None,
        lora=arguments.lora or shape == "llama-3-8b",
        compile=arguments.compile,
        peer_batch_size=arguments.peer_batch_size or (2 if shape else None),
    )
    if objective == "kto" and job.batch_size % 2:
        raise UserError("--batch-size: TRL's KTO takes its rows two at a time at least. Give an even number.")
    if job.batch_size % (job.peer_batch_size or 1):
        raise UserError(f"--peer-batch-size: {job.peer_batch_size} does not divide a step's {job.batch_size} rows.")
    for file in job.accuracy_files or ():
        classed_texts(file)
    if shape:
        write_model(shape, folder, job.device)
        return job, random_rows(shape, objective, job.batch_size * job.steps)
    return job, common_rows(job, arguments.data)


def _compare(arguments: argparse.Namespace, title: str, job: Job | HeadJob, rows: list[Any], peers: list[str]) -> None:
    runs: dict[str, list[Measurement]] = {way: [] for way in (OURS, *peers)}
    for _ in range(arguments.repeats):
        for way, measurements in runs.items():
            measurements.append(_measure(job, way, json.dumps(rows)))
            say(f"{way}: {measurements[-1].seconds:.1f} s")
    summary = summarize(runs)
    packages = ["torch", "transformers", PEERS[arguments.objective].package]
    print(table(f"{title}, {job.precision} on {job.device}", packages, summary))
    _write_json(arguments, {"job": job, "summary": summary, "runs": runs})


def _write_json(arguments: argparse.Namespace, results: Any) -> None:
    if arguments.json:
        arguments.json.write_text(json.dumps(results, default=dataclasses.asdict, indent=2), encoding="utf-8")


def _run_parallel(arguments: argparse.Namespace, ways: list[str]) -> None:
    from framework.benchmark.scaling import run_scaling, scaling_table

    if (rows := arguments.batch_size or 16) % 2:
        raise UserError("--batch-size: two independent runs get half of it each. Give an even number.")
    results = run_scaling(ways, arguments.steps, rows)
    print(f"a random Llama on 2 single-thread processes: {arguments.steps} timed steps of {rows} rows\n")
    print(scaling_table(results))
    _write_json(arguments, results)


def _peers(arguments: argparse.Namespace) -> list[str]:
    """With a random model: plain transformers, and TRL with Liger where they can run."""
    peer = PEERS[arguments.objective]
    known = [way for way in peer.ways if (way, arguments.objective) != (PLAIN, "kto")]
    ways = known[: peer.by_default] if arguments.peers is None else arguments.peers
    if odd := [way for way in ways if way not in known]:
        raise UserError(f"--peers: {odd[0]} does not run {arguments.objective}. Choose from: {', '.join(known)}.")
    if arguments.peers is None and (arguments.random or arguments.objective == "kto-head"):
        has_liger = find_spec("liger_kernel") and (
            not arguments.random or (find_spec("trl") and arguments.device == "cuda")
        )
        ways = [way for way in known if way in (PLAIN, "plain") or (has_liger and "liger" in way)]
    if find_spec(peer.module) is None and set(ways) - {PLAIN, "plain"}:
        raise UserError('the benchmark needs its peers. In the checkout, run: pip install ".[benchmark]"')
    return ways


def _measure(job: Job | HeadJob, way: str, rows: str) -> Measurement:
    from framework.benchmark.measure import worker_environment

    with tempfile.TemporaryDirectory(prefix="espalier-benchmark-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(dataclasses.asdict(job)), encoding="utf-8")
        (folder / "rows.json").write_text(rows, encoding="utf-8")
        environment = worker_environment(folder) | (TUNED_ALLOCATOR if way.endswith("-malloc") else {})
        command = [sys.executable, "-m", "framework.benchmark.worker", way, name]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise TrainingError(f"the run '{way}' ended with status {done.returncode}:\n{done.stderr[-3000:]}")
        return Measurement(**json.loads((folder / "result.json").read_text(encoding="utf-8")))
