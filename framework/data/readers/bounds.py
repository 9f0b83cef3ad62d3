"""Keeps the lines and rows of any format within the limits of `core/limits.py`."""

from collections.abc import Iterable, Iterator
from typing import IO

from framework.core import DataError
from framework.core.limits import (
    MAX_BLANK_CHARACTERS,
    MAX_CHARACTERS,
    MAX_OVERSIZED_ROWS,
    TOO_BLANK,
    TOO_LONG,
    TOO_MANY,
    measured,
)
from framework.data.readers.row import DataFile, Row

_SKIPPED_AT_ONCE = 2**20


def within_limits(rows: Iterable[Row]) -> Iterator[tuple[Row, int]]:
    """Yield each row with its number of characters and values. One that is past a limit has a `problem` instead.

    Raises:
        DataError: Too many rows are past the limits on size.
    """
    oversized = 0
    for row in rows:
        size, problem = measured(row.fields)
        problem = row.problem or problem
        oversized += problem in (TOO_LONG, TOO_MANY)
        if oversized > MAX_OVERSIZED_ROWS:
            raise DataError(f"{row.place}, and {MAX_OVERSIZED_ROWS} rows before it: {problem}")
        yield Row(row.place, None, problem) if problem else row, size


def bounded_lines(text: IO[str], file: DataFile) -> Iterator[str]:
    """Yield a file's lines. One that is past the size limit is cut just after it, so that it never fills the memory.

    Raises:
        DataError: There is too much blank space in a row, or too much has been cut off.
    """
    number = 0
    blank_characters = 0
    cut_characters = 0
    while line := text.readline(MAX_CHARACTERS + 2):
        number += 1
        blank_characters = blank_characters + len(line) if line.isspace() else 0
        if blank_characters > MAX_BLANK_CHARACTERS:
            raise DataError(f"{file}: {TOO_BLANK}")
        yield line
        while line and not line.endswith("\n"):
            line = text.readline(_SKIPPED_AT_ONCE)
            cut_characters += len(line)
            if cut_characters > MAX_OVERSIZED_ROWS * MAX_CHARACTERS:
                raise DataError(f"{file}, line {number}: {TOO_LONG}")
