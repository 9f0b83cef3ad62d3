"""Runs a Python command on a simulated card, with every process that it starts."""

import argparse
import os
import shutil
import sys

from tests import HUB_FOLDER, ORIGINAL_ENVIRONMENT
from tests.simulator import native
from tests.simulator.cards import CARDS
from tests.simulator.launching import environment


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tests.simulator",
        description=__doc__,
        epilog="Example: python -m tests.simulator h100 -m framework train job.json",
    )
    parser.add_argument("--devices", type=int, help="the number of cards (default: one for each rank of torchrun)")
    parser.add_argument("--memory", type=int, metavar="BYTES", help="the memory of each (default: the real card's)")
    parser.add_argument("card", choices=list(CARDS))
    parser.add_argument("command", nargs=argparse.REMAINDER, help="Python's arguments: -m MODULE, -c CODE or a script")
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("give a command after the card, such as: -m framework doctor")
    try:
        native.build()
    except native.BuildError as error:
        parser.exit(1, f"error: {error}\n")
    variables = environment(arguments.card, ORIGINAL_ENVIRONMENT, devices=arguments.devices, memory=arguments.memory)
    # The command takes this process's place, and so its signals and exit status. No exit handler runs after that.
    shutil.rmtree(HUB_FOLDER)
    os.execve(sys.executable, [sys.executable, *arguments.command], variables)


if __name__ == "__main__":
    main()
