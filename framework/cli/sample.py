"""`espalier sample`: answers rows as online RL would, writes the answers or rows to train on, and prints a summary."""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from framework.cli.arguments import add_config_arguments, check_early, check_files, config_from, whole_number
from framework.cli.choice import add_choice_arguments
from framework.core import UserError
from framework.core.files import COMPRESSION_SUFFIXES

_OTHER_FORMATS = *COMPRESSION_SUFFIXES, ".arrow", ".csv", ".parquet", ".tsv", ".xlsx"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="a new file for the JSON Lines")
    parser.add_argument(
        "--as",
        dest="form",
        choices=["rollouts", "sft", "pairs", "prompts"],
        default="rollouts",
        help="every completion (default), or rows to train on: the best, best against worst, or prompts with pass_rate",
    )
    parser.add_argument("--split", default="train", metavar="train|val|val.NAME", help="the rows (default train)")
    parser.add_argument("--model", metavar="FOLDER", help="another model: an export, a checkpoint or a work folder")
    add_choice_arguments(parser.add_mutually_exclusive_group())
    answers = parser.add_mutually_exclusive_group()
    answers.add_argument(
        "--samples", type=whole_number, metavar="N", help="completions for each row (default num_generations)"
    )
    answers.add_argument(
        "--replies", type=Path, metavar="FILE", help='replies in place of the model\'s: {"row": 1, "replies": [...]}'
    )
    parser.add_argument(
        "--pass-on",
        action="append",
        default=[],
        metavar="NAME",
        help="the reward that decides a pass, or `reward` for the sum; may be repeated (default the heaviest)",
    )
    parser.add_argument("--pass-at", type=float, metavar="VALUE", help="the least value that passes (default 1)")
    parser.add_argument("--overwrite", action="store_true", help="replace the output, or a part of other settings")


def run(arguments: argparse.Namespace) -> None:
    output = arguments.output.expanduser()
    replies = arguments.replies and arguments.replies.expanduser()
    check_files(None, replies=replies)
    if output.exists() and not output.is_file():
        raise UserError(f"--output: '{output}' is no plain file. Name one.")
    if output.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"--output: it is written as JSON Lines, and not as {output.suffix}. End its name in .jsonl.")
    if not math.isfinite(arguments.pass_at or 0):
        raise UserError("--pass-at: give a finite number.")
    cfg = config_from(arguments)
    if arguments.model is None:  # Otherwise the config's own model need not exist.
        check_early(cfg)
    with _printing_to_stderr():
        from framework.core.log import metrics_as_json
        from framework.core.progress import hide_loading_bars
        from framework.core.runtime.distributed import is_main
        from framework.sampling.job import Job, sample

        hide_loading_bars()
        job = Job(
            output=output,
            form=arguments.form,
            split=arguments.split,
            model=arguments.model,
            which=arguments.which,
            samples=arguments.samples,
            replies=replies,
            pass_on=tuple(arguments.pass_on),
            pass_at=arguments.pass_at,
            may_overwrite=arguments.overwrite,
            config_file=Path(arguments.config).expanduser(),
        )
        summary = sample(cfg, job)
    if is_main():
        print(metrics_as_json(summary))


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Keep stdout for the summary, whatever rewards, tools and the programs that they start may print."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
