"""Accounts for what reading a row has left unused, or has had to assume, so that a run can name it."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from framework.data.layouts.values import is_filled

# Data whose keys are themselves values would otherwise give a list as long as the file.
MAX_NAMES = 200
_MAX_NAME_LENGTH = 80
_INDEX = re.compile(r"\[\d+\]")


@dataclass
class RowAccount:
    """What there is to say about one row.

    Attributes:
        unused: The keys that hold something and were not read, such as `id` or `messages[].metadata`.
        remarks: What was assumed or changed. Each completes the sentence "12 rows ...".
    """

    unused: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


_ACCOUNT: ContextVar[RowAccount | None] = ContextVar("account", default=None)


@contextmanager
def accounting() -> Iterator[RowAccount]:
    """Collect what `note_unused` and `remark` are told inside the block. Outside one, they do nothing."""
    account = RowAccount()
    token = _ACCOUNT.set(account)
    try:
        yield account
    finally:
        _ACCOUNT.reset(token)


def note_unused(item: Mapping[str, object], name: str, used: Collection[str | None]) -> None:
    """Note each filled key of `item` that is not among `used`. `name` is the item's place in the row, or ""."""
    for key in item:
        if key not in used and is_filled(item[key]) and (account := _ACCOUNT.get()) is not None:
            path = f"{_INDEX.sub('[]', name)}.{key}" if name else str(key)
            account.unused.append(path[:_MAX_NAME_LENGTH])


def remark(text: str) -> None:
    """Note something about the row that its author may not expect, as the end of the sentence "12 rows ..."."""
    if (account := _ACCOUNT.get()) is not None:
        account.remarks.append(text)


class TrackedFields(dict[str, Any]):
    """A row's fields. A field counts as used once its value is taken by name."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self.used: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.used.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: object = None) -> Any:
        self.used.add(key)
        return super().get(key, default)


@dataclass
class Tally:
    """The accounts of many rows, as JSON values. Each entry is the number of rows, and the place of the first."""

    unused: dict[str, list[Any]] = field(default_factory=dict)
    remarks: dict[str, list[Any]] = field(default_factory=dict)
    ignored: dict[str, list[Any]] = field(default_factory=dict)

    def add_row(self, account: RowAccount, place: str) -> None:
        """Count one row, which stands at `place`."""
        for counts, names in ((self.unused, account.unused), (self.remarks, account.remarks)):
            for name in dict.fromkeys(names):
                _count(counts, name, 1, place)

    def add(self, later: "Tally", place_prefix: str = "") -> None:
        """Add the counts of rows that come later, and put `place_prefix` before their places."""
        for counts, others in ((self.unused, later.unused), (self.remarks, later.remarks)):
            for name, (count, place) in others.items():
                _count(counts, name, count, place_prefix + place)


def _count(counts: dict[str, list[Any]], name: str, count: int, place: str) -> None:
    if name in counts or len(counts) < MAX_NAMES:
        counts.setdefault(name, [0, place])[0] += count
