"""Accounts for what reading a row has left unused, or has had to assume, so that a run can name it."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from framework.data.layouts.rules import present_rules
from framework.data.layouts.values import is_filled

# Data whose keys are themselves values would otherwise give a list as long as the file.
MAX_NAMES = 200
_MAX_NAME_LENGTH = 80
_INDEX = re.compile(r"\[\d+\]")


class Unread(NamedTuple):
    """A key that holds something and was not read.

    Attributes:
        path: Where it stands in the row, such as `id` or `messages[].metadata`.
        value: What it holds.
        is_on_answer: Whether it stands on something that is trained, such as an assistant's message.
    """

    path: str
    value: object
    is_on_answer: bool = False


@dataclass
class RowAccount:
    """What there is to say about one row.

    Attributes:
        unused: The keys that were not read.
        ignored: The paths of those that were not read because the config says so.
        remarks: What was assumed or changed. Each completes the sentence "12 rows ...".
    """

    unused: list[Unread] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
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


def note_unused(item: Mapping[str, object], name: str, used: Collection[str | None], is_answer: bool = False) -> None:
    """Note each filled key of `item` that is not among `used`. `name` is the item's place in the row, or ""."""
    for key in item:
        if key not in used and is_filled(item[key]) and (account := _ACCOUNT.get()) is not None:
            path = f"{_INDEX.sub('[]', name)}.{key}" if name else str(key)
            path = path[:_MAX_NAME_LENGTH]
            if path in present_rules().ignored:
                account.ignored.append(path)
            else:
                account.unused.append(Unread(path, item[key], is_answer))


def unread_keys() -> list[Unread]:
    """Return the keys that the present `accounting` has been told of, except those that the config ignores."""
    account = _ACCOUNT.get()
    return [] if account is None else account.unused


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
        unused = [key.path for key in account.unused]
        for counts, names in ((self.unused, unused), (self.remarks, account.remarks), (self.ignored, account.ignored)):
            for name in dict.fromkeys(names):
                _count(counts, name, 1, place)

    def add(self, later: "Tally", place_prefix: str = "") -> None:
        """Add the counts of rows that come later, and put `place_prefix` before their places."""
        pairs = (self.unused, later.unused), (self.remarks, later.remarks), (self.ignored, later.ignored)
        for counts, others in pairs:
            for name, (count, place) in others.items():
                _count(counts, name, count, place_prefix + place)


def _count(counts: dict[str, list[Any]], name: str, count: int, place: str) -> None:
    if name in counts or len(counts) < MAX_NAMES:
        counts.setdefault(name, [0, place])[0] += count
