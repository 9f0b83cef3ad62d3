"""Prints messages for the user on stderr, so that stdout stays free for results. Secrets are hidden in them."""

import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from framework.core.secret import scrubbed

if TYPE_CHECKING:
    from rich.console import Console

_IS_MAIN = os.environ.get("RANK", "0") == "0"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_records: list[list[str]] = []


@functools.cache
def stderr_console(quiet: bool = not _IS_MAIN) -> "Console":
    """Return the console, which by default is silent on all ranks but rank 0. `--help` does not wait for rich."""
    from rich.console import Console

    # Markup is off because messages quote users' text.
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)


def printable(text: str) -> str:
    """Spell out the control characters that a terminal would act on."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def say(message: str, style: str | None = None) -> None:
    """Print a message on rank 0, in one of rich's styles if given."""
    stderr_console().print(printable(scrubbed(message)), style=style)


def warn(message: str) -> None:
    """Print a warning on rank 0."""
    for record in _records:
        record.append(scrubbed(message))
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
    stderr_console(quiet=False).show_cursor()  # A progress bar may have hidden it.
    stderr_console(quiet=False).print(printable(scrubbed(message)), style="red")
