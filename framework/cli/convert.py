"""`espalier convert`: turns a job of LLaMA-Factory, TRL or ms-swift into a config."""

import argparse
from pathlib import Path

from framework.cli.arguments import check_files
from framework.cli.schema_file import load_definitions, loss_options
from framework.config import Config
from framework.convert import convert_job
from framework.convert.job import TRAINERS_OF_KINDS
from framework.core import UserError, bullets, first_line, say, warn
from framework.core.files import writing

_SECTIONS = "model", "ref_model", "teacher", "dataset", "preprocessor", "train", "evaluation", "parallel", "megatron"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a YAML file of settings, or a shell script with the command")
    parser.add_argument("-o", "--output", type=Path, metavar="CONFIG", help="a new JSON or YAML file (default: stdout)")
    parser.add_argument("--trainer", choices=TRAINERS_OF_KINDS, help="what the job trains, if its file does not say")
    parser.add_argument("--processes", type=int, metavar="N", help="how many ran the job, if its file does not say")


def run(arguments: argparse.Namespace) -> None:
    output = arguments.output
    check_files(output)
    if arguments.processes is not None and arguments.processes < 1:
        raise UserError(f"--processes is {arguments.processes}. Give a number of 1 or more.")
    options = loss_options(load_definitions()["LOSSES"])
    try:
        job = convert_job(arguments.file, options, arguments.trainer, arguments.processes)
    except (AttributeError, KeyError, TypeError) as error:  # Such as a list where the peer takes a name.
        raise UserError(
            f"{arguments.file}: a setting has a form that its tool does not take ({first_line(error)}). Check that the "
            "job runs there."
        ) from None
    sections = {name: job.config[name] for name in _SECTIONS if name in job.config}
    config = Config(sections | ({"unconverted": job.unconverted} if job.unconverted else {}))
    if output is None:
        print(config.dump(), end="")
    else:
        with writing(output, "Name another file."):
            config.dump(output)
    say(f"converted a {job.kind} job of {job.peer}" + (f" into {output}" if output else ""))
    if job.not_needed:
        say(f"not needed here: {', '.join(job.not_needed)}")
    if job.notes:
        say(f"note:\n{bullets(job.notes, len(job.notes))}")
    if lines := [f"{name} is {reason}" for name, reason in job.unconverted.items()]:
        warn(
            "these settings were not carried over. The config does not train until you remove them from its section "
            f"`unconverted`:\n{bullets(lines, len(lines))}"
        )
