"""What a run tells its user. It goes to stderr, so that stdout stays free for results. Only rank 0 speaks."""

import os
import re

from rich.console import Console

# Markup is off because messages quote users' text.
_everywhere, console = (
    Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)
    for quiet in (False, os.environ.get("RANK", "0") != "0")
)

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out the control characters that a terminal would act on."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match.group()):02x}", text)


def say(message: str, style: str | None = None) -> None:
    console.print(printable(message), style=style)


def warn(message: str) -> None:
    say(f"warning: {message}", style="yellow")


def say_error(message: str) -> None:
    """An error, on any rank."""
    _everywhere.show_cursor()
    _everywhere.print(printable(message), style="red")
