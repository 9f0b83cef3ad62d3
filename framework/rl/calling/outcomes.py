"""The evidence that a tool is broken, which no single exception gives: it never works, whatever it is sent.

A healthy parser also answers all nonsense alike. So a failure counts only if something in it points away from the
arguments.
"""

import json
import os
import re
import sqlite3
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from framework.core.user_calls import describe_failure
from framework.rl.calling.data_flow import origin_of, own_entries
from framework.rl.calling.faults import http_status, is_deliberate

_ERRORS_OF_VALUES = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, SyntaxError, re.error
_UNUSABLE_DATABASE = sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_IOERR
_SCRIPT = re.compile(r"[^\s]+\.(py|sh|js|rb|pl|jar)")
_NO_SUCH_ENDPOINT = 403, 404, 405, 410
_QUOTED_OR_LAST = re.compile(r"""["'`](\w+)["'`]|(\w+)$""")


@dataclass(frozen=True)
class Outcome:
    """How a call ended that was no fault. One that succeeded has only its `source`.

    Attributes:
        source: What messages call the tool.
        arguments: The model's arguments, as JSON.
        place: The exception's class, and the instruction of the user's at which it arose.
        complaint: What it says, if that points away from the arguments.
        description: The exception as the user is shown it.
    """

    source: str
    arguments: str = ""
    place: str | None = None
    complaint: str | None = None
    description: str = ""


def failure(source: str, error: BaseException, arguments: Mapping[str, object]) -> Outcome:
    """Return the outcome of a call that has raised an exception."""
    written = json.dumps(arguments, ensure_ascii=False, default=str)
    places = [(entry.tb_frame.f_code.co_filename, entry.tb_lineno, entry.tb_lasti) for entry in own_entries(error)]
    complaint = None if is_deliberate(error) else _complaint(error, arguments, written)
    description = "" if complaint is None else describe_failure(error)
    return Outcome(source, written, f"{type(error).__name__} {places[-1:]}", complaint, description)


def proof_of_breakage(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """Return the calls that show a tool to be broken, out of all its calls in a batch. Mostly there are none."""
    by_place: dict[str | None, list[Outcome]] = {}
    for outcome in outcomes:
        by_place.setdefault(outcome.place, []).append(outcome)
    if None in by_place:
        return []
    for failed in by_place.values():
        is_alike = all(one.complaint is not None and one.complaint == failed[0].complaint for one in failed)
        if is_alike and len({one.arguments for one in failed}) > 1:
            return failed
    return []


def _complaint(error: BaseException, arguments: Mapping[str, object], written: str) -> str | None:
    """Return what an exception says, unless malformed arguments may explain it."""
    origin = origin_of(error, list(arguments.values()))
    if isinstance(error, subprocess.CalledProcessError) and origin.takes_arguments:
        words = error.cmd.split() if isinstance(error.cmd, str) else map(str, error.cmd)
        scripts = [word for word in words if _SCRIPT.fullmatch(word) and os.path.basename(word) not in written]
        return next((script for script in scripts if not os.path.exists(script)), None)
    if not origin.takes_arguments:
        is_own = True
    elif isinstance(error, _ERRORS_OF_VALUES):
        is_own = origin.takes_them_whole and isinstance(error, TypeError | AttributeError)
    elif status := http_status(error):
        is_own = status in _NO_SUCH_ENDPOINT
    elif isinstance(error, OSError):
        is_own = error.filename is not None and os.path.basename(str(error.filename)) not in written
    elif getattr(error, "sqlite_errorcode", None) in _UNUSABLE_DATABASE:
        is_own = True
    else:  # A database names the word that it stumbles over, which may be one of the tool's own.
        named = {quoted or last for quoted, last in _QUOTED_OR_LAST.findall(str(error))}
        is_own = bool(named & _words(" ".join(origin.literals)) - _words(written))
    return str(error) if is_own else None


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))
