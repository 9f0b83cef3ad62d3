"""A row as a file holds it, and how the file's field names map to those that layouts read."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from framework.config.data_sections import Dataset
from framework.core import DataError
from framework.core.files import COMPRESSION_SUFFIXES, open_text


@dataclass(frozen=True)
class Row:
    """One record of a file, before any layout interprets it.

    Once tokenized it is an `Example`, and `Rows` is a sequence of those, not of these.

    Attributes:
        place: Where the row stands in its file, such as "train.jsonl, line 7".
        fields: A mapping from field names to values, if the row is well formed. It is None if the row has a `problem`.
        problem: Why the row could not be parsed, and the fix.
        remark: What looks wrong with a row that can be used, as the end of the sentence "12 rows ...".
    """

    place: str
    fields: object
    problem: str | None = None
    remark: str | None = None


class EmptyFile(DataError):
    """A file holds nothing. Among other files, that is only worth a warning."""


@dataclass(frozen=True)
class DataFile:
    """A file of rows. It prints as its path.

    Attributes:
        encoding: The encoding that the config names for text that is not Unicode.
        sample_by: What makes one row of plain text: a `line`, a `paragraph` or the whole `document`.
        sheet: The sheet of a workbook to read.
        edition: The run's `dataset.rules`.
        flag_prefix: What the flags for these options begin with, such as "--", or None if a config gives them.
    """

    path: Path
    encoding: str | None = None
    sample_by: str | None = None
    sheet: str | None = None
    edition: int = Dataset.rules
    flag_prefix: str | None = None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def suffix(self) -> str:
        """The extension in lower case, without that of any compression: ".csv" for "Rows.CSV.gz"."""
        name = Path(self.path.name.lower())
        if name.suffix in COMPRESSION_SUFFIXES:
            name = name.with_suffix("")
        return name.suffix

    @property
    def reads_hidden_cells(self) -> bool:
        """Whether a workbook's merged cells and unsaved formulas are seen. Earlier rules took them for empty."""
        return self.edition > 3

    def open(self) -> AbstractContextManager[IO[str]]:
        """Open the file as text."""
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)  # Unlike `codecs.lookup`, this also refuses codecs that are not for text.
            except LookupError:
                setting = f"{self.flag_prefix or 'dataset.'}encoding"
                raise DataError(f"{setting}: {self.encoding!r} is not an encoding. Try cp1252 or gb18030.") from None
        return open_text(self.path, self.encoding, self._encoding_advice())

    def _encoding_advice(self) -> str:
        if self.flag_prefix:
            return f"Save it as UTF-8, or name its encoding, as in {self.flag_prefix}encoding cp1252."
        # The file's own entry is recommended, since `dataset.encoding` would also garble the run's UTF-8 files.
        example = "cp1252" if self.encoding is None else "..."
        entry = json.dumps({"name_or_path": str(self.path), "encoding": example}, ensure_ascii=False)
        if self.encoding is None:
            return f"Save it as UTF-8, or name its encoding in its entry in the config, as in {entry}."
        return f"The config names that encoding. Name the right one in this file's own entry: {entry}."


class WrittenFloat(float):
    """A number that keeps its spelling, so that an answer of 1.10 is not trained as 1.1."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


@lru_cache(maxsize=4096)
def normalize_name(name: object) -> str:
    """Undo what people vary in a header: lower the case, trim the ends, and turn spaces or hyphens into "_"."""
    return re.sub(r"(?<=\w)[\s-]+(?=\w)", "_", str(name).strip(" \t\xa0\ufeff").lower())


class ColumnsSetting(NamedTuple):
    """The setting with which the user maps columns to fields, as messages should show it.

    Attributes:
        name: What it is called, such as "dataset.columns" or "--columns".
        form: How it is given a value, as a format string with `name` and `value`.
    """

    name: str
    form: str = "{name}={value}"

    def written(self, value: object) -> str:
        """Return what the user types to set it to this JSON value."""
        return self.form.format(name=self.name, value=json.dumps(value))


CONFIG_COLUMNS = ColumnsSetting("dataset.columns")
FLAG_COLUMNS = ColumnsSetting("--columns", "{name} '{value}'")


@dataclass(frozen=True)
class FieldNames:
    """Maps the names that a file gives its fields to the names that layouts read.

    Attributes:
        expected: The fields that layouts read.
        columns: The file's name, or its column number from 0, for some of those fields. A name may be dotted.
        vague: The expected fields whose names alone do not show that a line is a table's header.
        prefers_prose: Whether the first line of a text file is taken for a sentence when it could be that or a header.
        setting: How messages name the setting from which `columns` comes.
    """

    expected: Collection[str] = ()
    columns: Mapping[str, str | int] = field(default_factory=dict)
    vague: Collection[str] = ()
    prefers_prose: bool = False
    setting: ColumnsSetting = CONFIG_COLUMNS

    @cached_property
    def positions(self) -> dict[str, int]:
        """The entries of `columns` that give a column number."""
        return {name: int(column) for name, column in self.columns.items() if str(column).isdecimal()}

    def is_known(self, name: str) -> bool:
        """Return whether a cell of a table's header names an expected field, directly or through `columns`."""
        return normalize_name(name) in self._known_names

    def count_known(self, cells: Sequence[str]) -> int:
        """Return how many cells of a line name a field. One vague name, which may as well be text, counts as none."""
        known = [normalize_name(cell) for cell in cells if self.is_known(cell)]
        mapped = map(normalize_name, self.columns.values())
        is_vague = len(known) == 1 and self._spellings.get(known[0]) in self.vague and known[0] not in mapped
        return 0 if is_vague else len(known)

    def is_in_row(self, name: str, row: Mapping[Any, Any]) -> bool:
        """Return whether the row has the column that `columns` gives to the field `name`."""
        # A table that is read by position may still have a header, which then names the field itself.
        return find_column(row, self.columns[name]) is not None or (
            name in self.positions and _find_key(row, name) is not None
        )

    def renamed(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        """Return the row under the expected names.

        A field that `columns` maps wins over an exact name, and that wins over a name that differs in case or spaces.
        """
        if not self.columns and all(key in self.expected for key in row):
            return dict(row)
        mapped = {name: found for name, column in self.columns.items() if (found := find_column(row, column))}
        unmapped = dict(row)
        for found in mapped.values():
            unmapped = _without(unmapped, found.path)
        respelled = {self._spellings.get(normalize_name(key), key): value for key, value in unmapped.items()}
        exact = {key: value for key, value in unmapped.items() if key in respelled}
        return respelled | exact | {name: found.value for name, found in mapped.items()}

    @cached_property
    def _spellings(self) -> dict[str, str]:
        numbered = {f"sentence_{n}": f"sentence{n}" for n in (1, 2) if f"sentence{n}" in self.expected}
        return numbered | {normalize_name(name): name for name in self.expected}

    @cached_property
    def _known_names(self) -> set[str]:
        column_names = (column for name, column in self.columns.items() if name not in self.positions)
        return {*self._spellings, *map(normalize_name, column_names)}


class Column(NamedTuple):
    """A value of a row, and the keys that lead to it."""

    path: tuple[object, ...]
    value: object


def find_column(row: Mapping[Any, Any], name: str | int) -> Column | None:
    """Return the row's column `name`, or None. If no key is called so, each dot in it leads into an object."""
    if (key := _find_key(row, name)) is not None:
        return Column((key,), row[key])
    outer, dot, inner = str(name).partition(".")
    key = _find_key(row, outer) if dot else None
    found = find_column(row[key], inner) if key is not None and isinstance(row[key], Mapping) else None
    return Column((key, *found.path), found.value) if found else None


def _without(row: Mapping[Any, Any], path: Sequence[object]) -> dict[Any, Any]:
    first, *rest = path
    if rest and first in row:
        return {**row, first: _without(row[first], rest)}
    return {key: value for key, value in row.items() if key != first}


def _find_key(row: Mapping[Any, Any], name: str | int) -> object:
    """Return the row's key for `name`, which may differ from it in case or spaces, or None if it has none."""
    if name in row:
        return name
    return next((key for key in row if normalize_name(key) == normalize_name(name)), None)
