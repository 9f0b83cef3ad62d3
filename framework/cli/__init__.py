"""The commands. Each module has `add_arguments(parser)` and `run(arguments)`, and imports torch only in `run`."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from framework import __version__

COMMANDS = {
    "train": "Train, evaluate and export. Run again, it resumes.",
    "eval": "Evaluate the run's newest checkpoint, or else the model, and print the metrics as JSON.",
    "preview": "Show the rows as they will be trained, without loading weights.",
    "export": "Make a model folder from a checkpoint.",
    "infer": "Chat with a model, or run it over a file: generate or embed.",
    "report": "Write one HTML page about a run, or comparing several.",
    "list": "Show the registered components and their options.",
    "examples": "Copy the example configs and data into ./configs.",
    "benchmark": "Compare time, memory and loss with TRL, sentence-transformers and Liger Kernel.",
}
_MODULES = {"list": "registered"}  # A module of that name would hide the built-in here.
_SPREAD = "train", "eval", "preview"


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    listing = "commands:\n" + "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    top = argparse.ArgumentParser("espalier", epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    top.add_argument("command", choices=COMMANDS)
    top.add_argument("--version", action="version", version=__version__)
    name = top.parse_args(argv[:1] or ["--help"]).command

    command = import_module(f"{__name__}.{_MODULES.get(name, name)}")
    parser = argparse.ArgumentParser(f"espalier {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    arguments = parser.parse_intermixed_args(argv[1:])

    from framework.core.console import say, say_error
    from framework.core.errors import TrainingError, UserError, exit_status

    if isinstance(sys.stdout, io.TextIOWrapper):  # Rows may hold text that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _ranks(name in _SPREAD) as takes_part:
            if takes_part:
                command.run(arguments)
        sys.stdout.flush()
    except (UserError, TrainingError) as error:
        say_error(f"error: {error}")
        return exit_status(error)
    except KeyboardInterrupt as stop:
        say(str(stop) or "interrupted")
        return 128 + getattr(stop, "number", signal.SIGINT)
    except BrokenPipeError:  # The reader has had enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


@contextmanager
def _ranks(is_spread: bool) -> Iterator[bool]:
    """Whether this process has anything to do. A command that is not spread is left to rank 0, alone."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield True
    elif is_spread:
        from framework.cli.ranks import all_ranks

        with all_ranks():
            yield True
    else:
        os.environ["WORLD_SIZE"] = "1"
        yield os.environ.get("RANK", "0") == "0"
