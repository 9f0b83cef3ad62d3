"""Streams the rows of JSON and JSON Lines files, each with the line on which it begins."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from framework.core.errors import DataError, excerpt
from framework.core.limits import (
    MAX_BLANK_CHARACTERS,
    MAX_CHARACTERS,
    MAX_LEVELS,
    MAX_VALUES,
    TOO_BLANK,
    TOO_LONG,
    TOO_MANY,
    spells_too_many_values,
)
from framework.data.readers.bounds import bounded_lines
from framework.data.readers.row import DataFile, Row, WrittenFloat

CHUNK_CHARACTERS = 2**20
_EXCERPT_CHARACTERS = 200
_SPACE = re.compile(r"[\s\ufeff]*")


class _RepeatedKey(ValueError):
    """An object has the same key twice. The message is that key."""


def _dict_without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    content = dict(pairs)
    if len(content) < len(pairs):
        raise _RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return content


_DECODER = json.JSONDecoder(object_pairs_hook=_dict_without_repeats, parse_float=WrittenFloat, strict=False)
# It only finds where a value ends, and keeps none of its objects and numbers.
_SKIPPER = json.JSONDecoder(object_pairs_hook=bool, parse_float=bool, parse_int=bool, strict=False)


def looks_like_json(head: Sequence[str], has_json_suffix: bool) -> bool:
    """Return whether a file is JSON, judging by `head`, its first two non-blank lines."""
    if has_json_suffix:
        return any(line.lstrip().startswith(("{", "[")) for line in head)
    # Plain text may begin with a bracket too, so other files must show the start of an object.
    return re.match(r'\s*(\[\s*)?\{\s*("|$)', "".join(head)) is not None


def read_json_rows(file: DataFile, head: Sequence[str]) -> Iterator[Row]:
    """Yield the rows of a JSON or JSON Lines file, whose first two non-blank lines are `head`."""
    with file.open() as text:
        if _is_json_lines(head):
            yield from _read_lines(bounded_lines(text, file), file)
        else:
            yield from _read_document(text, file)


def _is_json_lines(head: Sequence[str]) -> bool:
    first = head[0].strip()
    if first.startswith("[") or first == "{":
        return False
    if len(head) > 1 and first.startswith("{") and not first.endswith("}"):
        # The first object either goes on in the next line, or is a broken row that another row follows.
        return head[-1].strip().startswith('{"')
    return True


def _read_lines(lines: Iterable[str], file: DataFile) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_CHARACTERS + 1:
            yield Row(f"{file}, line {number}", None, TOO_LONG)
        elif spells_too_many_values(line):
            yield Row(f"{file}, line {number}", None, TOO_MANY)
        # Files joined with `cat` have byte-order marks in the middle.
        elif content := line.lstrip("\ufeff").rstrip():
            try:
                yield Row(f"{file}, line {number}", _DECODER.decode(content))
            except (ValueError, RecursionError) as error:
                yield Row(f"{file}, line {number}", None, _describe(error))


@dataclass
class _Window:
    """The part of a file's text that is being parsed, so that a list of rows need not fit in memory."""

    file: IO[str]
    text: str = ""
    position: int = 0  # An index into `text`.
    line: int = 1  # The line of the file on which `position` lies.

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def read_more(self) -> bool:
        """Drop the parsed text and append the next chunk. Return False at the end of the file."""
        # The start of the current line is kept if it is near, because error messages quote it.
        start = max(self.text.rfind("\n", 0, self.position) + 1, self.position - _EXCERPT_CHARACTERS)
        chunk = self.file.read(max(CHUNK_CHARACTERS, len(self.text) - start))
        if not chunk:
            return False
        self.text = self.text[start:] + chunk
        self.position -= start
        return True

    def peek(self) -> str:
        """Skip any whitespace, and return the next character, or "" at the end of the file."""
        skipped = 0
        while True:
            if space := _SPACE.match(self.text, self.position):
                skipped += space.end() - self.position
                self.advance(space.end())
            if skipped > MAX_BLANK_CHARACTERS:
                raise OverflowError(TOO_BLANK)
            if self.position < len(self.text) or not self.read_more():
                return self.text[self.position : self.position + 1]

    def accept(self, character: str) -> bool:
        """Consume `character` if it comes next, and return whether it did."""
        if self.peek() != character:
            return False
        self.position += 1
        return True

    def read_value(self) -> object:
        """Consume and return the next JSON value. Raise `OverflowError` if it is past the size limit."""
        if len(self.text) <= 2 * MAX_VALUES:  # A value takes two characters at least.
            with suppress(json.JSONDecodeError):
                value, end = _DECODER.raw_decode(self.text, self.position)
                if end < len(self.text):
                    self.advance(end)
                    return value
        end = self._read_to_end_of_value()
        if spells_too_many_values(self.text[self.position : end]):
            raise OverflowError(TOO_MANY)
        value, end = _DECODER.raw_decode(self.text, self.position)
        self.advance(end)
        return value

    def _read_to_end_of_value(self) -> int:
        while True:
            try:
                _, end = _SKIPPER.raw_decode(self.text, self.position)
                # A number that reaches the end of the window may go on in the next chunk.
                if end < len(self.text) or not self.read_more():
                    return end
            except json.JSONDecodeError as error:
                # More text cannot mend an error that lies far from the end of the window.
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if may_be_cut and len(self.text) - self.position > MAX_CHARACTERS:
                    raise OverflowError(TOO_LONG) from None
                if may_be_cut and spells_too_many_values(self.text[self.position :]):
                    raise OverflowError(TOO_MANY) from None
                if not may_be_cut or not self.read_more():
                    raise


def _read_document(text: IO[str], file: DataFile) -> Iterator[Row]:
    """Yield the rows of a JSON list, or of objects that follow one another over several lines each."""
    window = _Window(text)
    is_list = window.accept("[")
    try:
        for number in itertools.count(1):
            has_ended = window.accept("]") if is_list else window.peek() == ""
            if has_ended:
                break
            yield Row(f"{file}, row {number} (line {window.line})", window.read_value())
            if is_list and not window.accept(",") and window.peek() != "]":
                raise json.JSONDecodeError("Expecting ',' or ']'", window.text, window.position)
        if window.peek():
            raise json.JSONDecodeError("More follows the list of rows", window.text, window.position)
    except UnicodeDecodeError:
        raise  # It is a ValueError too, but `DataFile.open` has the right message for it.
    except (OverflowError, RecursionError, ValueError) as error:
        # Nothing marks where the next row begins, so the rest of the file cannot be read either.
        window.advance(error.pos if isinstance(error, json.JSONDecodeError) else window.position)
        raise DataError(f"{file}, line {window.line}: {_describe(error)}") from None


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        where = f"column {error.colno}, at {excerpt(error.doc, error.pos)}"
        return f"not valid JSON ({error.msg}, {where}). Check its quotes, commas and brackets, and remove comments."
    if isinstance(error, OverflowError):
        return str(error)
    if isinstance(error, _RepeatedKey):
        return f"field '{error}' is given twice. Keep one."
    return f"the row is nested over {MAX_LEVELS} levels deep, or holds a number too long to read. Simplify it."
