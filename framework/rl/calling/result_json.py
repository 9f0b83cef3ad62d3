"""Turns what a tool returns into the values of JSON, in the same way in every process."""

import dataclasses
import enum
import json
import re
import sqlite3
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from contextlib import suppress
from typing import Any

import numpy as np
import pydantic
from pydantic_core import to_jsonable_python

from framework.rl.calling.faults import EnvironmentFault

_MOST_CHARACTERS = 2**21
_CHARACTERS_PER_VALUE = 16
_CUT = "... (the rest is left out)"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")


class JsonValues:
    """Converts one result. A sequence is cut once the whole is far longer than any prompt, since it may be endless."""

    def __init__(self) -> None:
        self._room = _MOST_CHARACTERS

    def of(self, value: Any) -> object:
        """Return a value as JSON has it.

        Raises:
            EnvironmentFault: It has an object of which nothing but its address can be written.
        """
        self._room -= _CHARACTERS_PER_VALUE + (len(value) if isinstance(value, str) else 0)
        if isinstance(value, enum.Enum):
            return self.of(value.value)
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, bytes | bytearray | memoryview):
            return self.of(bytes(value).decode(errors="backslashreplace"))
        if isinstance(value, Mapping):
            return {self._key(key): self.of(member) for key, member in value.items()}
        if isinstance(value, Set) and not isinstance(value, MappingView):
            return _sorted([self.of(member) for member in value])
        if (unpacked := _unpacked(value)) is not value:
            return self.of(unpacked)
        if isinstance(value, Sequence | Iterator | MappingView):
            return self._listed(value)  # type: ignore[arg-type]
        return _single(value)

    async def of_stream(self, stream: AsyncIterator[object]) -> list[object]:
        """Return what an async generator yields."""
        members: list[object] = []
        async for member in stream:
            if self._room <= 0:
                return [*members, _CUT]
            members.append(self.of(member))
        return members

    def _listed(self, values: Iterable[object]) -> list[object]:
        members: list[object] = []
        for member in values:
            if self._room <= 0:
                return [*members, _CUT]
            members.append(self.of(member))
        return members

    def _key(self, key: object) -> str:
        plain = self.of(key)
        return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def _sorted(members: list[Any]) -> list[object]:
    try:
        return sorted(members)
    except TypeError:
        return sorted(members, key=json.dumps)


def _unpacked(value: Any) -> object:
    """Return a record, an array or a table in built-in containers, and anything else as it is."""
    if isinstance(value, type):
        return value
    if isinstance(value, sqlite3.Row):
        names = value.keys()
        return dict(zip(names, value, strict=True)) if len(set(names)) == len(names) else tuple(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump()
    if hasattr(value, "iloc"):
        return _from_pandas(value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "Mm":
            return value.astype(str).tolist()
        if value.dtype.kind == "f":  # 0.1 in single precision would become 0.10000000149011612.
            return np.asarray(value).astype(str).astype(float).tolist()
    for method in ("tolist", "to_dicts", "to_pylist", "to_list"):
        if hasattr(type(value), method):
            return getattr(value, method)()
    return value


def _from_pandas(table: Any) -> object:
    """Return a frame as its rows, and a series as its values. Labels are kept unless they only number the rows."""
    has_labels = any(table.index.names) or table.index.dtype.kind != "i"
    if table.ndim == 2 and has_labels:
        table = table.reset_index(allow_duplicates=True)
    table = table.astype(object).where(table.notna(), None)
    if table.ndim == 1:
        if not has_labels:
            return table.tolist()
        return table.to_dict() if table.index.is_unique else list(table.items())
    return table.to_dict("records") if table.columns.is_unique else table.to_dict("split", index=False)


def _single(value: object) -> object:
    """Return a date, a decimal, a path and the like as pydantic writes it, and any other object as its text."""
    with suppress(ValueError, TypeError):
        return to_jsonable_python(value)
    text = str(value)
    if _ADDRESS.search(text):
        raise EnvironmentFault(
            f"its result has an object of the class {type(value).__name__}, which has no text to show the model. "
            "Return a string, a dict or a dataclass, or give the class a __str__."
        )
    return text
