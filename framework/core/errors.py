"""Errors that the commands show as a message, without a traceback."""

import difflib
from collections.abc import Iterable, Sequence

MAX_PROBLEMS_SHOWN = 30


class UserError(Exception):
    """A mistake that the user can fix. The commands exit with status 2."""


class ConfigError(UserError):
    """One or more wrong config keys. Each problem starts with its dotted key."""

    def __init__(self, problems: str | Sequence[str]) -> None:
        self.problems = [problems] if isinstance(problems, str) else list(problems)
        many = f"the config has {len(self.problems)} problems:\n{bullets(self.problems)}"
        super().__init__(self.problems[0] if len(self.problems) == 1 else many)

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return type(self), (self.problems,)


class DataError(UserError):
    """A data file, or rows of it, that cannot be trained on."""


class TrainingError(Exception):
    """A run that cannot go on although its input passed the checks. The commands exit with status 1."""


class Interrupted(KeyboardInterrupt):
    """A run that has saved after SIGTERM or Ctrl-C. The commands exit with 128 plus the signal's number."""

    def __init__(self, number: int) -> None:
        super().__init__("interrupted. The same command continues the run.")
        self.number = number


def exit_status(error: BaseException) -> int:
    return 2 if isinstance(error, UserError) else 1


def bullets(lines: Sequence[str], most: int = MAX_PROBLEMS_SHOWN) -> str:
    shown = [f"  - {line}" for line in lines[:most]]
    if len(lines) > most:
        shown.append(f"  ... and {len(lines) - most} more")
    return "\n".join(shown)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or all of them when none is near."""
    names = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.65)
    if near:
        return f"Did you mean '{names[near[0]]}'?"
    return f"Choose from: {', '.join(sorted(names.values()))}." if names else "Remove it."


def excerpt(text: str, position: int) -> str:
    """What stands at `position`, with tabs and invisible characters spelt out."""
    start = max(text.rfind("\n", 0, position) + 1, position - 20)
    return repr(text[start : position + 20].partition("\n")[0])


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
