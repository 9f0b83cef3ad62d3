"""`espalier report` writes one HTML page about a run, or comparing several."""

import argparse
from functools import partial
from pathlib import Path

from framework.cli.arguments import add_code_arguments, whole_number
from framework.core import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="WORK_DIR", help="a run may still be going")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: report.html in the last work folder"
    )
    parser.add_argument(
        "--samples",
        type=partial(whole_number, minimum=0),
        default=4,
        metavar="N",
        help="answers before and after (default 4). Unless the run has generated them, this loads both models",
    )
    add_code_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from framework.report import write_report

    file = write_report(
        arguments.runs,
        arguments.output,
        samples=arguments.samples,
        trust_remote_code=arguments.trust_remote_code,
        plugins=arguments.plugins,
    )
    say("open this file in a browser:")
    print(file)
