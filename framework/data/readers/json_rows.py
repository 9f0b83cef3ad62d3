"""Reads rows from JSON and JSON Lines files, and remembers where each one stood."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from framework.core.errors import DataError, excerpt
from framework.core.limits import MAX_CHARACTERS, MAX_LEVELS, TOO_LONG
from framework.data.readers.row import Row, TextFile, WrittenFloat, bounded_lines


class _RepeatedKey(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        keys = [key for key, _ in pairs]
        raise _RepeatedKey(next(key for key in content if keys.count(key) > 1))
    return content


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=WrittenFloat, strict=False)
CHUNK = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")


def looks_like_json(head: Sequence[str], is_named_json: bool) -> bool:
    """`head` is a file's first two filled lines. In other files than .json, a text may begin with a bracket too."""
    if is_named_json:
        return any(line.lstrip().startswith(("{", "[")) for line in head)
    return re.match(r'\s*(\[\s*)?\{\s*("|$)', "".join(head)) is not None


def read_json_rows(path: TextFile, head: Sequence[str]) -> Iterator[Row]:
    first, last = head[0].strip(), head[-1].strip()
    spans_lines = first.startswith("{") and not first.endswith("}") and not last.startswith('{"') and len(head) > 1
    with path.open() as file:
        if first.startswith("[") or first == "{" or spans_lines:
            yield from _read_document(file, path)
        else:
            yield from _read_lines(bounded_lines(file), path)


def _read_lines(lines: Iterable[str], path: TextFile) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        # Files joined with `cat` have byte-order marks in the middle.
        if len(line) > MAX_CHARACTERS + 1:
            yield Row(f"{path}, line {number}", None, TOO_LONG)
        elif text := line.lstrip("\ufeff").rstrip():
            try:
                yield Row(f"{path}, line {number}", _DECODER.decode(text))
            except (ValueError, RecursionError) as error:
                yield Row(f"{path}, line {number}", None, _describe(error))


class _Window:
    """The part of a file's text that is being read, so that a list of rows need not fit in memory."""

    def __init__(self, file: IO[str]) -> None:
        self.file, self.text, self.position, self.line = file, "", 0, 1

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def extend(self) -> bool:
        """False at the end of the file. The present line's beginning stays if it is near, for messages."""
        start = max(self.text.rfind("\n", 0, self.position) + 1, self.position - 200)
        if more := self.file.read(max(CHUNK, len(self.text) - start)):
            self.text, self.position = self.text[start:] + more, self.position - start
        return bool(more)

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self.text, self.position)
            self.advance(space.end() if space else self.position)
            if self.position < len(self.text) or not self.extend():
                return self.text[self.position : self.position + 1]

    def take(self, mark: str) -> bool:
        if found := self.peek() == mark:
            self.position += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
                if end < len(self.text) or not self.extend():
                    self.advance(end)
                    return value
            except json.JSONDecodeError as error:
                # An error far from the end of the text so far is not for want of more of it.
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if may_be_cut and len(self.text) - self.position > MAX_CHARACTERS:
                    raise OverflowError from None
                if not (may_be_cut and self.extend()):
                    raise


def _read_document(file: IO[str], path: TextFile) -> Iterator[Row]:
    """The rows of a JSON list, or of objects that follow one another over several lines each."""
    window = _Window(file)
    in_list = window.take("[")
    try:
        for number in itertools.count(1):
            if window.take("]") if in_list else not window.peek():
                break
            yield Row(f"{path}, row {number} (line {window.line})", window.value())
            if in_list and not window.take(",") and window.peek() != "]":
                raise json.JSONDecodeError("Expecting ',' or ']'", window.text, window.position)
        if window.peek():
            raise json.JSONDecodeError("More follows the list of rows", window.text, window.position)
    except (OverflowError, RecursionError, ValueError) as error:
        if isinstance(error, UnicodeDecodeError):
            raise
        # Nothing marks where the next row begins, so the rest of the file cannot be read either.
        window.advance(getattr(error, "pos", window.position))
        raise DataError(f"{path}, line {window.line}: {_describe(error)}") from None


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        where = f"column {error.colno}, at {excerpt(error.doc, error.pos)}"
        return f"not valid JSON ({error.msg}, {where}). Check its quotes, commas and brackets, and remove comments."
    if isinstance(error, OverflowError):
        return TOO_LONG
    if isinstance(error, _RepeatedKey):
        return f"field '{error}' is given twice. Keep one."
    return f"the row is nested over {MAX_LEVELS} levels deep, or holds a number too long to read. Simplify it."
