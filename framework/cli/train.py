"""`espalier train`: trains, evaluates and exports, or resumes a run."""

import argparse
import math
import os
from contextlib import AbstractContextManager, nullcontext, suppress

from framework.cli.arguments import add_config_arguments, trainer_from, whole_number
from framework.core import UserError

_PER_MACHINE = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--dry-run", action="store_true", help="check everything, print steps, tokens, memory and disk, and stop"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="remove what an earlier run wrote in the work folder, and start afresh"
    )
    cluster = parser.add_argument_group("a dry run for another cluster")
    cluster.add_argument("--processes", type=whole_number, metavar="N", help="the processes of all machines together")
    cluster.add_argument(
        "--per-machine", type=whole_number, metavar="N", help=f"those of each machine (default: up to {_PER_MACHINE})"
    )
    cluster.add_argument("--device-memory", type=_gibibytes, metavar="GIB", help="what is free on each accelerator")


def run(arguments: argparse.Namespace) -> None:
    with _cluster_from(arguments):
        _train(arguments)


def _gibibytes(text: str) -> int:
    """Parse a positive number of GiB into bytes, as an argparse `type`."""
    with suppress(ValueError):
        if 1 <= (size := float(text) * 2**30) < math.inf:
            return int(size)
    raise argparse.ArgumentTypeError(f"expected a number of GiB above 0, such as 79, got '{text}'")


def _cluster_from(arguments: argparse.Namespace) -> AbstractContextManager[None]:
    """Return the context in which the run is planned for the cluster that the flags describe, if they do."""
    flags = {
        "--processes": arguments.processes,
        "--per-machine": arguments.per_machine,
        "--device-memory": arguments.device_memory,
    }
    given = next((flag for flag, value in flags.items() if value is not None), None)
    if given is None:
        return nullcontext()
    if not arguments.dry_run:
        raise UserError(f"{given}: it only plans a run. Add --dry-run, or start the processes with torchrun.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise UserError(f"{given}: one process plans for all. Run this command without torchrun.")
    processes = arguments.processes or arguments.per_machine or 1
    per_machine = arguments.per_machine or min(processes, _PER_MACHINE)
    if processes % per_machine:
        raise UserError(
            f"--processes: {processes} do not fill machines of {per_machine}. Set --per-machine to a number that "
            "divides them."
        )

    from framework.memory.cluster import Cluster

    return Cluster(processes, per_machine, arguments.device_memory).planned()


def _train(arguments: argparse.Namespace) -> None:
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
