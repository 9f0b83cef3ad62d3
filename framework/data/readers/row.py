"""A row as a file holds it, and how the file's names for its fields relate to ours."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Any, Self

from framework.core.errors import DataError
from framework.core.files import open_text
from framework.core.limits import MAX_CHARACTERS


@dataclass(frozen=True)
class Row:
    place: str
    fields: Any
    problem: str | None = None
    """Why the row could not be parsed."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str | None = None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    def open(self) -> AbstractContextManager[IO[str]]:
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except LookupError:
                raise DataError(
                    f"dataset.encoding: {self.encoding!r} is not an encoding. Try cp1252 or gb18030."
                ) from None
        fix = "Save it as UTF-8, or name its encoding, as in dataset.encoding=cp1252 or gb18030."
        return open_text(self.path, self.encoding, fix)


def bounded_lines(file: IO[str]) -> Iterator[str]:
    """A line past the limit is cut just after it, so that it never fills the memory."""
    while line := file.readline(MAX_CHARACTERS + 2):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(2**20)
        yield line


class WrittenFloat(float):
    """A number that keeps its spelling, so that an answer of 1.10 is not trained as 1.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


@lru_cache(maxsize=4096)
def plain_name(name: object) -> str:
    """A field's name without what people vary in a header: case, and spaces or hyphens."""
    return re.sub(r"(?<=\w)[\s-]+(?=\w)", "_", str(name).strip(" \t\xa0\ufeff").lower())


@dataclass(frozen=True)
class FieldNames:
    """`ours` are the fields that layouts read. `columns` gives some of them another name, or a position from 0."""

    ours: Collection[str] = ()
    columns: Mapping[str, str | int] = field(default_factory=dict)

    @cached_property
    def positions(self) -> dict[str, int]:
        return {ours: int(theirs) for ours, theirs in self.columns.items() if str(theirs).isdecimal()}

    def is_known(self, name: str) -> bool:
        return plain_name(name) in self._known

    def renamed(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        """The row under our names. An exact name wins over one that differs in case or spaces."""
        taken = {ours: key for ours, theirs in self.columns.items() if (key := find_key(row, theirs)) is not None}
        rest = {name: value for name, value in row.items() if name not in taken.values()}
        spelt = {self._spellings.get(plain_name(name), name): value for name, value in rest.items()}
        exact = {name: value for name, value in rest.items() if name in spelt}
        return spelt | exact | {ours: row[key] for ours, key in taken.items()}

    @cached_property
    def _spellings(self) -> dict[str, str]:
        numbered = {f"sentence_{number}": f"sentence{number}" for number in (1, 2) if f"sentence{number}" in self.ours}
        return numbered | {plain_name(name): name for name in self.ours}

    @cached_property
    def _known(self) -> set[str]:
        named = (theirs for ours, theirs in self.columns.items() if ours not in self.positions)
        return {*self._spellings, *map(plain_name, named)}


def find_key(row: Mapping[Any, Any], name: str | int) -> Any:
    """The row's own spelling of `name`, or None."""
    return name if name in row else next((key for key in row if plain_name(key) == plain_name(name)), None)
