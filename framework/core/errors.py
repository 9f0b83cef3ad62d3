"""Errors that the commands show as a message, without a traceback."""

import difflib
from collections.abc import Iterable, Sequence

from framework.core.secret import scrubbed

MAX_PROBLEMS_SHOWN = 30


class _Message(Exception):
    """An error whose text is meant to be shown, and so holds no secret."""

    def __str__(self) -> str:
        return scrubbed(super().__str__())


class UserError(_Message):
    """A mistake that the user can fix. The commands exit with status 2."""


class ConfigError(UserError):
    """One or more wrong config keys.

    Args:
        problems: One message or several, each starting with its dotted key. They are kept as the list `problems`.
    """

    def __init__(self, problems: str | Sequence[str]) -> None:
        self.problems = [scrubbed(problem) for problem in ([problems] if isinstance(problems, str) else problems)]
        summary = f"the config has {len(self.problems)} problems:\n{bullets(self.problems)}"
        super().__init__(self.problems[0] if len(self.problems) == 1 else summary)

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        # Errors are pickled to reach the other ranks, and the default would pass the joined message as one problem.
        return type(self), (self.problems,)


class DataError(UserError):
    """A data file, or rows of it, that cannot be trained on."""


class TrainingError(_Message):
    """A run that cannot go on although its input passed the checks. The commands exit with status 1."""


class StepNotTaken(TrainingError):
    """A failure, on all ranks alike, that has left the weights as the last step made them. The trainer saves them."""


class Interrupted(KeyboardInterrupt):
    """A run that has saved after SIGTERM or Ctrl-C. The commands exit with 128 plus the signal's number."""

    def __init__(self, number: int) -> None:
        super().__init__("interrupted. The same command continues the run.")
        self.number = number


def exit_status(error: BaseException) -> int:
    """Return the status with which a command exits after `error`."""
    return 2 if isinstance(error, UserError) else 1


def bullets(lines: Sequence[object], limit: int = MAX_PROBLEMS_SHOWN) -> str:
    """Format `lines` as an indented list, and replace those past `limit` with their count."""
    shown = [f"  - {line}" for line in lines[:limit]]
    if len(lines) > limit:
        shown.append(f"  ... and {len(lines) - limit} more")
    return "\n".join(shown)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name nearest to `word`, or all of them when none is near."""
    names = {name.lower(): name for name in known}
    near = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.65)
    if near:
        return f"Did you mean '{names[near[0]]}'?"
    return f"Choose from: {', '.join(sorted(names.values()))}." if names else "Remove it."


def missing_extra(feature: str, extra: str) -> str:
    """Return the sentences that tell how to install what `feature` needs."""
    return f'{feature} needs the extra "{extra}". {install_advice(extra)}'


def install_advice(extra: str) -> str:
    """Return how to add an extra. It names the extra's own packages, which works however Espalier was installed."""
    import shlex
    from importlib import metadata

    try:
        requirements = metadata.requires("espalier") or []
    except metadata.PackageNotFoundError:
        requirements = []
    packages = [line.partition(";")[0].strip() for line in requirements if line.endswith(f'extra == "{extra}"')]
    return f"Run: pip install {shlex.join(packages)}" if packages else f'In the checkout, run: pip install ".[{extra}]"'


def excerpt(text: str, position: int) -> str:
    """Quote the part of a line around the index `position`, with tabs and invisible characters spelt out."""
    start = max(text.rfind("\n", 0, position) + 1, position - 20)
    return repr(text[start : position + 20].partition("\n")[0])


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message without any secret, or its class's name if it has no message."""
    lines = scrubbed(str(error)).strip().splitlines()
    return lines[0] if lines else type(error).__name__
