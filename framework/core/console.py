"""Prints messages for the user on stderr, so that stdout stays free for results."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console


def _stderr_console(quiet: bool) -> Console:
    # Markup is off because messages quote users' text.
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)


# The console for ordinary messages, which is silent on all ranks but rank 0.
console = _stderr_console(quiet=os.environ.get("RANK", "0") != "0")
_all_ranks_console = _stderr_console(quiet=False)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_records: list[list[str]] = []


def printable(text: str) -> str:
    """Spell out the control characters that a terminal would act on."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def say(message: str, style: str | None = None) -> None:
    """Print a message on rank 0, in one of rich's styles if given."""
    console.print(printable(message), style=style)


def warn(message: str) -> None:
    """Print a warning on rank 0."""
    for record in _records:
        record.append(message)
    say(f"warning: {message}", style="yellow")


@contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Yield a list that collects this rank's warnings during the block. They are printed as usual."""
    _records.append([])
    try:
        yield _records[-1]
    finally:
        _records.pop()


def say_error(message: str) -> None:
    """Print an error on whichever rank meets it."""
    _all_ranks_console.show_cursor()  # A progress bar may have hidden it.
    _all_ranks_console.print(printable(message), style="red")
