"""Trains the same steps with Espalier and with TRL, each run in a fresh process, and reports the ratios."""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import framework
from framework.cli.benchmark.job import OURS, WAYS, Job, Measurement
from framework.cli.benchmark.report import summarize, table
from framework.core.console import say
from framework.core.errors import TrainingError, UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    peers = [way for way in WAYS if way != OURS]
    parser.add_argument("objective", choices=["dpo", "sft"])
    parser.add_argument("data", help="a data file; its first rows are used, in order")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--batch-size", type=_count, help="rows a step (default: 2 for dpo, 8 for sft)")
    parser.add_argument("--steps", type=_count, default=8, help="default: %(default)s")
    parser.add_argument("--repeats", type=_count, default=1, help="rounds of alternating runs; medians are reported")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers[:2], help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement to this file")


def run(arguments: argparse.Namespace) -> None:
    if find_spec("trl") is None:
        raise UserError('the benchmark needs TRL. In the checkout, run: pip install ".[benchmark]"')
    if arguments.json and not arguments.json.parent.is_dir():
        raise UserError(f"--json: there is no folder '{arguments.json.parent}'. Create it first.")

    from framework.cli.benchmark.rows import common_rows
    from framework.core.device import pick_runtime

    batch_size = arguments.batch_size or {"dpo": 2, "sft": 8}[arguments.objective]
    device = pick_runtime(arguments.device, arguments.precision).device.type
    job = Job(arguments.objective, arguments.model, batch_size, arguments.steps, arguments.precision, device)
    rows = json.dumps(common_rows(job, arguments.data))
    runs: dict[str, list[Measurement]] = {way: [] for way in (OURS, *arguments.peers)}
    for _ in range(arguments.repeats):
        for way, measurements in runs.items():
            measurements.append(_measure(job, way, rows))
            say(f"{way}: {measurements[-1].seconds:.1f} s")
    summary = summarize(runs)
    print(table(job, arguments.data, summary))
    if arguments.json:
        everything = {"job": job, "summary": summary, "runs": runs}
        arguments.json.write_text(json.dumps(everything, default=dataclasses.asdict, indent=2), encoding="utf-8")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got '{text}'")
    return int(text)


def _measure(job: Job, way: str, rows: str) -> Measurement:
    with tempfile.TemporaryDirectory(prefix="espalier-benchmark-") as name:
        folder = Path(name)
        (folder / "job.json").write_text(json.dumps(dataclasses.asdict(job)), encoding="utf-8")
        (folder / "rows.json").write_text(rows, encoding="utf-8")
        paths = [str(Path(framework.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {"ESPALIER_CACHE": str(folder / "cache"), "PYTHONPATH": os.pathsep.join(paths), **WAYS[way]}
        command = [sys.executable, "-m", f"{__name__}.worker", way, name]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise TrainingError(f"the run '{way}' ended with status {done.returncode}:\n{done.stderr[-3000:]}")
        return Measurement(**json.loads((folder / "result.json").read_text(encoding="utf-8")))
