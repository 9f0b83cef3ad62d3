"""Finds the SQLite connections on which a thread may be stuck. No signal ends a query, but `interrupt` does.

That also breaks a connection's half-read cursors, so the connections of other episodes are spared where possible.
"""

import gc
import inspect
import sqlite3
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType, ModuleType

_DEPTH = 4
_MOST_MEMBERS = 1000


def interrupt(connections: Iterable[sqlite3.Connection]) -> None:
    """End the queries that are under way on these connections. Any thread may call this."""
    for connection in connections:
        with suppress(sqlite3.ProgrammingError):  # It is closed.
            connection.interrupt()


def named_by(thread: int) -> list[sqlite3.Connection]:
    """Return the connections that the function which a thread is in can reach from its variables."""
    frame = sys._current_frames().get(thread)
    if frame is None:
        return []
    names = frame.f_code.co_names
    level = [*frame.f_locals.values(), *(frame.f_globals.get(name) for name in names)]
    namespaces = [one for one in level if issubclass(type(one), ModuleType | type)]
    level += [inspect.getattr_static(one, name, None) for one in namespaces for name in names]
    found = []
    for _ in range(_DEPTH):
        found += _connections_among(level)
        holders = {id(one): one for one in level if not issubclass(type(one), ModuleType | type | FunctionType)}
        level = [member for holder in holders.values() for member in gc.get_referents(holder)[:_MOST_MEMBERS]]
    return found


def unnamed() -> list[sqlite3.Connection]:
    """Return the connections that no object keeps, such as that of `connect(path).execute(query)`."""
    connections = every_connection()
    kept = {
        id(member)
        for holder in gc.get_referrers(*connections)
        # A connection's cache of statements, which is callable, refers back to it.
        if holder is not connections and not isinstance(holder, sqlite3.Cursor | tuple) and not _is_cache(holder)
        for member in gc.get_referents(holder)
    }
    return [connection for connection in connections if id(connection) not in kept]


def every_connection() -> list[sqlite3.Connection]:
    """Return all connections of the process."""
    return _connections_among(gc.get_objects())


def _connections_among(objects: Iterable[object]) -> list[sqlite3.Connection]:
    # `isinstance` would run the `__class__` property of any proxy.
    return [one for one in objects if issubclass(type(one), sqlite3.Connection)]  # type: ignore[misc]


def _is_cache(holder: object) -> bool:
    return hasattr(type(holder), "cache_info") or (isinstance(holder, dict) and "__wrapped__" in holder)
