"""Tells an error that the model has caused, and is shown, from a fault of the tool, which must teach it nothing."""

import dis
import json
import os
import re
import socket
from collections.abc import Iterator, Mapping
from types import TracebackType
from urllib.error import URLError

from framework.core import first_line
from framework.core.user_calls import TooSlow, describe_failure, users_frames

# Each client library has classes of its own, which share no base but are named alike.
_LOST_CLASS = re.compile(
    r"Connect(ion|or)?(Error|Closed|Fail|Lost|Refused|Reset|Timeout|Exception)|Disconnect|NetworkError|RpcError"
    r"|(Remote|^)ProtocolError|IncompleteRead|ChunkedEncoding|MaxRetry|(Broken|Closed)Resource|Unavailable"
    r"|ServerSelection|ClientOSError"
)
_BROKEN_CLASS = re.compile(r"Timeout|TimedOut|Authentication|Credentials")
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
    """

    def __init__(self, source: str, problem: str | BaseException) -> None:
        self.source = source
        self.is_lost_connection = isinstance(problem, BaseException) and any(map(_is_lost, _chain(problem)))
        self.is_timeout = isinstance(problem, TooSlow)
        if isinstance(problem, EnvironmentFault):
            problem = f"failed: {first_line(problem)}"
        super().__init__(f"{source} {problem if isinstance(problem, str) else f'raised {describe_failure(problem)}'}")


def is_fault(error: BaseException, arguments: Mapping[str, object]) -> bool:
    """Return whether an error is the tool's own, given the arguments that the model has called it with."""
    if isinstance(error, EnvironmentFault | TooSlow):
        return True
    if _is_in_evaluated_text(error):
        return False
    if any(_is_lost(one) or _is_broken(one) for one in _chain(error)):
        return True
    if isinstance(error, BaseExceptionGroup):
        return any(is_fault(one, arguments) for one in error.exceptions)
    return not isinstance(error, Exception) or _is_bug(error, json.dumps(arguments, ensure_ascii=False, default=str))


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yield an error and all that it wraps. `raise ... from None` hides the rest."""
    seen = [error]
    for one in seen:
        yield one
        inner = [one.__cause__ if one.__suppress_context__ else one.__context__]
        inner += one.exceptions if isinstance(one, BaseExceptionGroup) else ()
        seen += [other for other in inner if other is not None and not any(other is known for known in seen)]


def _status(error: BaseException) -> int:
    """Return the HTTP status that an error reports, or 0."""
    holders = error, getattr(error, "response", None)
    found = [getattr(holder, name, None) for holder in holders for name in ("status_code", "status")]
    return next((status for status in found if isinstance(status, int)), 0)


def _is_lost(error: BaseException) -> bool:
    if isinstance(error, EnvironmentFault):
        return error.retry
    if status := _status(error):
        return status in _BUSY_STATUSES
    if isinstance(error, ConnectionError | socket.gaierror | URLError):
        return True
    return any(_LOST_CLASS.search(base.__name__) for base in type(error).__mro__)


def _is_broken(error: BaseException) -> bool:
    if status := _status(error):
        return status >= 500 or status in _REFUSING_STATUSES
    return isinstance(error, EnvironmentFault) or any(_BROKEN_CLASS.search(one.__name__) for one in type(error).__mro__)


def _is_in_evaluated_text(error: BaseException) -> bool:
    """Return whether the error arose in text that the tool has given to `eval` or `exec`."""
    frames = users_frames(error)
    return any(
        frame.filename.startswith("<")
        and not frame.filename.startswith("<frozen")
        and (frame.name == "<module>" or frame.filename != frames[0].filename)
        for frame in frames[1:]
    )


def _is_bug(error: Exception, arguments: str) -> bool:
    """Return whether the tool would fail in this way whatever the model had written."""

    def is_from_model(value: object) -> bool:
        return isinstance(value, str) and re.search(rf"(?<!\w){re.escape(value)}(?!\w)", arguments) is not None

    if isinstance(error, _BUGS):
        # A calculator raises this itself for a name that the model has made up.
        return not (isinstance(error, NameError) and _is_deliberate(error))
    if isinstance(error, AttributeError):
        return not (isinstance(error.name, str) and f': "{error.name}"' in arguments)
    if isinstance(error, SyntaxError):
        return os.path.isfile(error.filename or "")
    if isinstance(error, OSError):
        return error.errno is not None and not is_from_model(os.path.basename(str(error.filename or "")) or None)
    entries = _entries(error)
    if isinstance(error, KeyError) and error.args:  # A key that the code itself spells out.
        is_written = any(error.args[0] in entry.tb_frame.f_code.co_consts for entry in entries if not _raises(entry))
        return is_written and isinstance(error.args[0], str) and not is_from_model(error.args[0])
    frames = users_frames(error)
    is_in_tool = bool(frames) and frames[0].filename == frames[-1].filename
    return isinstance(error, TypeError) and is_in_tool and not _is_deliberate(error)


def _entries(error: BaseException) -> list[TracebackType]:
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _raises(entry: TracebackType) -> bool:
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"


def _is_deliberate(error: BaseException) -> bool:
    """Return whether a `raise` statement has raised the error, and not an operation that failed."""
    return any(map(_raises, _entries(error)[-1:]))
