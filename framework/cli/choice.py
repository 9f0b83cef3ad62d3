"""The flags by which a command says what it takes of a run's models, or of a model's files."""

import argparse


def add_choice_arguments(group: "argparse._MutuallyExclusiveGroup") -> None:
    """Add `--best` and `--last`, which set `which`."""
    helps = {
        "best": "of a work folder, the best model (default if the run keeps one)",
        "last": "of a work folder, the last model",
    }
    for which, text in helps.items():
        group.add_argument(f"--{which}", dest="which", action="store_const", const=which, help=text)


def add_tensors_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--ignore-tensors`, for a command that has no config to name them in."""
    parser.add_argument(
        "--ignore-tensors",
        action="append",
        metavar="PATTERN",
        help="leave out the tensors of the model's files that match; may be repeated",
    )
