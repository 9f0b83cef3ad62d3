"""`espalier train`: trains, evaluates and exports, or resumes a run."""

import argparse

from framework.cli.arguments import add_config_arguments, trainer_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    trainer_from(arguments).train()
