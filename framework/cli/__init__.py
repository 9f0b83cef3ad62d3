"""The `espalier` command line.

Each command is a module with `add_arguments(parser)` and `run(arguments)`. It imports torch only inside `run`, so that
`--help` and simple mistakes are answered at once.
"""

import argparse
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import TracebackType

from framework import __version__
from framework.cli import peer_usage
from framework.core.errors import Interrupted, TrainingError, UserError, exit_status
from framework.core.secret import scrubbed

COMMANDS = {
    "train": "Train, evaluate and export. Run again, it resumes.",
    "eval": "Print a model's metrics as JSON, or compare several models on the same rows.",
    "preview": "Show the rows as they will be trained, without loading weights.",
    "sample": "Answer rows as RL would, and score them: try rewards, measure pass@k, or make rows to train on.",
    "export": "Make a model folder from a checkpoint or an adapter, and upload it.",
    "convert": "Turn a job of LLaMA-Factory, TRL or ms-swift into a config.",
    "infer": "Chat with a model, or run it over a file: generate, classify, embed or score.",
    "mine": "Add hard negatives from a corpus to rows of a query and its positive.",
    "report": "Write one HTML page about a run, or comparing several.",
    "list": "Show the registered components and their options.",
    "examples": "Copy the example configs and data into ./configs.",
    "doctor": "Check each kernel, precision, objective and strategy on this machine against the CPU.",
    "benchmark": "Compare time, memory and loss with TRL, sentence-transformers and Liger Kernel.",
}
_MODULES = {"list": "registered"}  # A module of that name would hide the built-in here.


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, by default from `sys.argv`, and return the exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv and argv[0] in peer_usage.PEER_COMMANDS:
        _command_parser().error(f"there is no command '{argv[0]}'. Here it is {peer_usage.PEER_COMMANDS[argv[0]]}.")
    name = _command_parser().parse_args(argv[:1] or ["--help"]).command
    command = import_module(f"{__name__}.{_MODULES.get(name, name)}")
    parser = peer_usage.CommandParser(name, COMMANDS[name], argv[1:])
    command.add_arguments(parser)
    arguments = parser.parse_intermixed_args(argv[1:])

    from framework.core.console import say, say_error

    if isinstance(sys.stdout, io.TextIOWrapper):  # Rows may hold text that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        is_distributed = name in peer_usage.COMMANDS_WITH_CONFIG or (name == "infer" and arguments.input is not None)
        _run_on_ranks(partial(command.run, arguments), is_distributed)
        sys.stdout.flush()
    except (UserError, TrainingError) as error:
        say_error(f"error: {error}")
        return exit_status(error)
    except KeyboardInterrupt as interrupt:
        say(str(interrupt) or "interrupted")
        return 128 + (interrupt.number if isinstance(interrupt, Interrupted) else signal.SIGINT)
    except BrokenPipeError:  # The reader closed the pipe, as `head` does. The flush at exit must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception:
        sys.excepthook = _print_traceback
        raise
    return 0


def _print_traceback(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Print an unexpected error as Python does, but without secrets, which a plug-in's error may quote."""
    sys.stderr.write(scrubbed("".join(traceback.format_exception(kind, error, trace))))


def _command_parser() -> argparse.ArgumentParser:
    """Build the parser of the first argument alone, so that only the chosen command's module is imported."""
    listing = "commands:\n" + "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser("espalier", epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("--version", action="version", version=__version__)
    return parser


def _run_on_ranks(run: Callable[[], None], is_distributed: bool) -> None:
    """Call `run`. Under torchrun, rank 0 alone runs a command that is not distributed."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        run()
    elif is_distributed:
        from framework.cli.ranks import process_group

        with process_group():
            run()
    else:
        os.environ["WORLD_SIZE"] = "1"
        if os.environ.get("RANK", "0") == "0":
            run()
