"""`espalier benchmark` does the same work with Espalier and with its peers, and prints the ratios."""

import argparse
import json
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from framework.benchmark.features import FEATURES
from framework.benchmark.job import PEERS, SHAPES
from framework.benchmark.options import (
    DEFAULT_DECODER,
    DEFAULT_ENCODER,
    DEFAULT_IMAGE_MODEL,
    DEFAULT_STEPS,
    DEFAULT_STEPS_ON_IMAGES,
    DEFAULT_TEACHER,
    BenchmarkOptions,
)
from framework.cli.arguments import whole_number
from framework.core import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("objective", choices=list(PEERS))
    parser.add_argument(
        "data",
        nargs="?",
        help="a data file; its first rows are used. wide takes preference pairs, and images needs no file",
    )
    models = parser.add_mutually_exclusive_group()
    models.add_argument(
        "--model", help=f"default: {DEFAULT_DECODER}, {DEFAULT_ENCODER} for encoders, {DEFAULT_IMAGE_MODEL} for images"
    )
    models.add_argument(
        "--random", choices=list(SHAPES), help="random weights of this shape, and random rows unless a file is named"
    )
    parser.add_argument("--teacher", help=f"distillation: the model to learn from (default: {DEFAULT_TEACHER})")
    parser.add_argument("--lora", action="store_true", help="rank 16 on all linear layers; always on for llama-3-8b")
    parser.add_argument("--compile", action="store_true", help="compile Espalier's layers on a CPU too, as on a GPU")
    parser.add_argument(
        "--batch-size", type=whole_number, help="rows a step (1 to 64 by objective, and 16 for random rows)"
    )
    parser.add_argument(
        "--peer-batch-size",
        type=whole_number,
        help="rows per micro-batch of the peers",
    )
    parser.add_argument("--max-tokens", type=whole_number, help="Espalier's tokens per micro-batch (default: auto)")
    parser.add_argument(
        "--sizes",
        type=whole_number,
        nargs="+",
        default=list(BenchmarkOptions.sizes),
        help="embedding: the vector sizes",
    )
    parser.add_argument("--test", metavar="FILE", help="embedding, classification: measure accuracy on these texts")
    parser.add_argument(
        "--steps", type=whole_number, help=f"default: {DEFAULT_STEPS}, or {DEFAULT_STEPS_ON_IMAGES} for images"
    )
    parser.add_argument(
        "--shape",
        type=whole_number,
        nargs=4,
        default=list(BenchmarkOptions.shape),
        metavar=tuple("BTHV"),
        help="kto-head: batch size, sequence length, hidden size and vocabulary size",
    )
    parser.add_argument(
        "--rows",
        type=whole_number,
        nargs="+",
        default=list(BenchmarkOptions.rows),
        help="startup: the rows of each file",
    )
    parser.add_argument(
        "--repeats", type=whole_number, default=1, help="rounds of alternating runs; medians are reported"
    )
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: bf16 on a GPU that has it, else fp32")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    variants = list(dict.fromkeys(variant for peer in PEERS.values() for variant in peer.variants))
    parser.add_argument("--peers", nargs="*", choices=variants, help="the variants to compare with; see the manual")
    parser.add_argument("--only", nargs="+", choices=list(FEATURES), help="wide, images: what to measure")
    parser.add_argument(
        "--image-options",
        type=_json_object,
        metavar="JSON",
        help="images: the processor's options, as in preprocessor.image (default: one tile for the default model)",
    )
    parser.add_argument("--train-towers", action="store_true", help="images: train the image towers too")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement to this file")


def run(arguments: argparse.Namespace) -> None:
    options = options_from(arguments)

    from framework.benchmark.runner import run_benchmark

    result = run_benchmark(options)
    print(result.table)
    if arguments.json:
        arguments.json.write_text(result.to_json(), encoding="utf-8")


def options_from(arguments: argparse.Namespace) -> BenchmarkOptions:
    """Check the parsed arguments, and return the benchmark's options."""
    if arguments.json and not arguments.json.parent.is_dir():
        raise UserError(f"--json: there is no folder '{arguments.json.parent}'. Create it first.")
    values = {field.name: getattr(arguments, field.name) for field in fields(BenchmarkOptions)}
    values["shape"] = tuple(arguments.shape)
    return BenchmarkOptions(**values)


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"""expected a JSON object such as {{"do_resize": true}}, got '{text}'""")
