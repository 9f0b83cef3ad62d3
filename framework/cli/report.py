"""One self-contained HTML page, without scripts, for one run or several."""

import argparse
from functools import partial
from pathlib import Path

from framework.cli.arguments import add_code_arguments, count
from framework.core.console import say
from framework.core.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="WORK_DIR", help="a run may still be going")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: report.html in the last work folder"
    )
    parser.add_argument(
        "--samples",
        type=partial(count, least=0),
        default=4,
        metavar="N",
        help="answers before and after (default 4). Unless the run has generated them, this loads both models",
    )
    add_code_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    from framework.core.config.plugins import import_plugins
    from framework.core.files import write_text
    from framework.report.page import MARK, render
    from framework.report.runs import read_runs
    from framework.report.samples import samples_of

    runs = read_runs(arguments.runs)
    output = arguments.output or arguments.runs[-1] / "report.html"
    try:
        if output.exists() and MARK.encode() not in output.read_bytes()[:1000]:
            raise UserError(f"'{output}' exists, and is no report. Name another file with --output.")
        output.parent.mkdir(parents=True, exist_ok=True)
        import_plugins(arguments.plugins)
        samples = [samples_of(one, arguments.samples, arguments.trust_remote_code) for one in runs]
        write_text(output, render(runs, samples))
    except OSError as error:
        raise UserError(f"cannot write '{output}' ({error.strerror}). Name another file with --output.") from None
    say("open this file in a browser:")
    print(output)
