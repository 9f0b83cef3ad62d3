"""Reads plain text as documents: one for each line, for each paragraph, or for the whole file."""

import itertools
import re
from collections.abc import Iterable, Iterator

from framework.core import DataError
from framework.core.limits import MAX_CHARACTERS, MAX_VALUES, TOO_LONG, TOO_MANY_LINES
from framework.data.readers.bounds import bounded_lines
from framework.data.readers.row import DataFile, Row

_WRAPPED = (
    "go on with the sentence of the line before, and each line ends with an end token. If the text is wrapped, give "
    'the file\'s entry "sample_by": "paragraph" or "document"'
)
_ENDS_IN_A_WORD = re.compile(r"[\w,]\s*\Z")
_MIN_WRAPPED_WIDTH = 40


def read_plain_text(file: DataFile) -> Iterator[Row]:
    """Yield rows with a `text` field. Line breaks inside a paragraph or a document are kept."""
    with file.open() as text:
        lines = enumerate(bounded_lines(text, file), 1)
        if file.sample_by in (None, "line"):
            yield from _each_line(lines, file)
        else:
            yield from _each_block(lines, file)


def _each_line(lines: Iterable[tuple[int, str]], file: DataFile) -> Iterator[Row]:
    previous = ""
    for number, line in lines:
        if line.strip():
            is_wrapped = (
                line[0].islower() and len(previous) > _MIN_WRAPPED_WIDTH and _ENDS_IN_A_WORD.search(previous[-9:])
            )
            remark = _WRAPPED if is_wrapped and file.sample_by is None else None
            yield Row(f"{file}, line {number}", {"text": line.removesuffix("\n")}, remark=remark)
        previous = line


def _each_block(lines: Iterable[tuple[int, str]], file: DataFile) -> Iterator[Row]:
    lines = itertools.dropwhile(lambda line: not line[1].strip(), lines)
    for is_block, block in itertools.groupby(lines, lambda line: file.sample_by == "document" or bool(line[1].strip())):
        if is_block:
            row = _block_row(block, file)
            if row.problem and file.sample_by == "paragraph":  # The next one may be any distance away.
                raise DataError(f"{row.place}: {row.problem}")
            yield row
            if row.problem:
                return


def _block_row(block: Iterator[tuple[int, str]], file: DataFile) -> Row:
    """Join the numbered lines of a paragraph or a document. Those after a limit are left unread."""
    number, first_line = next(block)
    place = f"{file}, line {number}"
    parts: list[str] = []
    size = 0
    for line in itertools.chain([first_line], (line for _, line in block)):
        parts.append(line)
        size += len(line)
        if size > MAX_CHARACTERS:
            return Row(place, None, TOO_LONG)
        if len(parts) > MAX_VALUES:
            return Row(place, None, TOO_MANY_LINES)
    return Row(place, {"text": "".join(parts).rstrip("\n")})
