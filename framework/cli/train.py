"""`espalier train`: trains, evaluates and exports, or resumes a run."""

import argparse

from framework.cli.arguments import add_config_arguments, trainer_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="check everything, print steps, tokens, memory and disk, and stop"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="remove what an earlier run wrote in the work folder, and start afresh"
    )


def run(arguments: argparse.Namespace) -> None:
    trainer = trainer_from(arguments)
    # A plug-in's constructor need not take `overwrite`, so it is only given that where `train` could not start anew.
    if arguments.overwrite and trainer.kept_defaults:
        trainer = trainer_from(arguments, overwrite=True)
    if arguments.dry_run:
        from framework.trainers.dry_run import dry_run

        dry_run(trainer, arguments.overwrite)
    elif arguments.overwrite:
        trainer.train(overwrite=True)
    else:
        trainer.train()  # A subclass's method may take no arguments.
