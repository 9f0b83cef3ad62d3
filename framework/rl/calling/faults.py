"""Tells an error that the model has caused, and is shown, from a fault of the tool, which must teach it nothing."""

import dis
import json
import os
import re
import socket
import sqlite3
from collections.abc import Iterator, Mapping
from types import ModuleType
from urllib.error import URLError

from framework.core import first_line
from framework.core.user_calls import TooSlow, describe_failure, users_frames
from framework.rl.calling.data_flow import entries_of, own_entries

# Each client library has classes of its own, which share no base but are named alike.
_LOST_CLASS = re.compile(
    r"Connect(ion|or)?(Error|Closed|Fail|Lost|Refused|Reset|Timeout|Exception)|Disconnect|NetworkError|RpcError"
    r"|(Remote|^)ProtocolError|IncompleteRead|ChunkedEncoding|MaxRetry|(Broken|Closed)Resource|Unavailable"
    r"|ServerSelection|ClientOSError"
)
_TIMEOUT_CLASS = re.compile(r"Timeout|TimedOut")
_REFUSED_CLASS = re.compile(r"Authentication|Credentials")
_BUSY_STATUSES = 429, 502, 503, 504
_REFUSING_STATUSES = 401, 407, 408
_BUGS = NameError, ImportError, MemoryError, NotImplementedError, SystemExit


class EnvironmentFault(Exception):
    """Raise this from a tool or an environment for a failure that is not the model's. The episode is not trained.

    Args:
        message: What went wrong, and what the user can do. It is shown if the run stops.
        retry: Whether it may pass, as a lost connection may. The episode then starts again a few times, after which
            the run stops.
    """

    def __init__(self, message: str = "", retry: bool = False) -> None:
        super().__init__(message)
        self.retry = retry


class Fault(Exception):
    """Ends an episode for a reason that is not the model's.

    Attributes:
        source: What has failed, such as "the tool 'search'".
        is_lost_connection: Whether another try may succeed.
        is_timeout: Whether it has used up its time limit.
        is_clients_timeout: Whether a limit within the user's code has passed.
    """

    def __init__(self, source: str, problem: str | BaseException) -> None:
        self.source = source
        self.is_lost_connection = isinstance(problem, BaseException) and any(map(_is_lost, _chain(problem)))
        self.is_timeout = isinstance(problem, TooSlow)
        wrapped = _chain(problem) if isinstance(problem, BaseException) and not self.is_timeout else ()
        self.is_clients_timeout = any(_is_of_class(one, _TIMEOUT_CLASS) for one in wrapped)
        if isinstance(problem, EnvironmentFault):
            problem = f"failed: {first_line(problem)}"
        super().__init__(f"{source} {problem if isinstance(problem, str) else f'raised {describe_failure(problem)}'}")


def is_fault(error: BaseException, arguments: Mapping[str, object], owner: object) -> bool:
    """Return whether an error is clearly the tool's own. Whether any other is shows only in a whole batch.

    Args:
        error: What the tool has raised.
        arguments: What the model has called it with.
        owner: The object of which the tool is a method, or else the tool.
    """
    if isinstance(error, EnvironmentFault | TooSlow):
        return True
    if _is_in_evaluated_text(error):
        return False
    if any(_is_lost(one) or _is_broken(one) for one in _chain(error)):
        return True
    if isinstance(error, BaseExceptionGroup):
        return any(is_fault(one, arguments, owner) for one in error.exceptions)
    if not isinstance(error, Exception) or _is_bug(error, arguments, owner):
        return True
    return not arguments and not is_deliberate(error)


def is_deliberate(error: BaseException) -> bool:
    """Return whether a `raise` or an `assert` of the user's has raised the error, and not an operation or a library."""
    return any(
        dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
        for entry in own_entries(error)[-1:]
        if entry is entries_of(error)[-1]
    )


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yield an error and all that it wraps. `raise ... from None` hides the rest."""
    seen = [error]
    for one in seen:
        yield one
        inner = [one.__cause__ if one.__suppress_context__ else one.__context__]
        inner += one.exceptions if isinstance(one, BaseExceptionGroup) else ()
        seen += [other for other in inner if other is not None and not any(other is known for known in seen)]


def http_status(error: BaseException) -> int:
    """Return the HTTP status that an error reports, or 0."""
    holders = error, getattr(error, "response", None)
    found = [getattr(holder, name, None) for holder in holders for name in ("status_code", "status")]
    return next((status for status in found if isinstance(status, int)), 0)


def _is_lost(error: BaseException) -> bool:
    if isinstance(error, EnvironmentFault):
        return error.retry
    if status := http_status(error):
        return status in _BUSY_STATUSES
    if isinstance(error, ConnectionError | socket.gaierror | URLError):
        return True
    return _is_of_class(error, _LOST_CLASS)


def _is_of_class(error: BaseException, name: re.Pattern[str]) -> bool:
    return any(name.search(base.__name__) for base in type(error).__mro__)


def _is_broken(error: BaseException) -> bool:
    if status := http_status(error):
        return status >= 500 or status in _REFUSING_STATUSES
    if isinstance(error, EnvironmentFault) or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_INTERRUPT:
        return True
    return _is_of_class(error, _TIMEOUT_CLASS) or _is_of_class(error, _REFUSED_CLASS)


def _is_in_evaluated_text(error: BaseException) -> bool:
    """Return whether the error arose in text that the tool has given to `eval` or `exec`."""
    frames = users_frames(error)
    return any(
        frame.filename.startswith("<")
        and not frame.filename.startswith("<frozen")
        and (frame.name == "<module>" or frame.filename != frames[0].filename)
        for frame in frames[1:]
    )


def _is_bug(error: Exception, arguments: Mapping[str, object], owner: object) -> bool:
    """Return whether the tool would fail in this way whatever the model had written."""
    if isinstance(error, _BUGS):
        # A calculator raises this itself for a name that the model has made up.
        return not (isinstance(error, NameError) and is_deliberate(error))
    if isinstance(error, AttributeError) and error.name and (error.obj is owner or isinstance(error.obj, ModuleType)):
        written = json.dumps(list(arguments.values()), ensure_ascii=False, default=str)
        return not (re.search(rf"\b{re.escape(error.name)}\b", written) and _is_looked_up_by_text(error))
    return isinstance(error, SyntaxError) and os.path.isfile(error.filename or "")


def _is_looked_up_by_text(error: AttributeError) -> bool:
    """Return whether the missing attribute was asked for as `getattr` does, and is not spelt out in the code."""
    return all(error.name not in entry.tb_frame.f_code.co_names for entry in own_entries(error)[-1:])
