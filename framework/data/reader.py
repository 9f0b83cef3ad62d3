"""Reads rows from JSON and JSON Lines files, whatever their extension, and remembers where each one stood."""

import glob
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

from framework.core.errors import DataError, excerpt, suggest
from framework.core.files import open_text


@dataclass(frozen=True)
class Row:
    place: str
    fields: Any
    problem: str | None = None
    """Why the row could not be parsed."""


class WrittenFloat(float):
    """A number that keeps its spelling, so that an answer of 1.10 is not trained as 1.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class _RepeatedKey(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        keys = [key for key, _ in pairs]
        raise _RepeatedKey(next(key for key in content if keys.count(key) > 1))
    return content


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=WrittenFloat, strict=False)
_SPACE = re.compile(r"[\s\ufeff]*")


def find_files(source: str | PathLike[str] | Sequence[str]) -> list[Path]:
    """The files of a path, a glob, or a list of them."""
    files = []
    for pattern in [source] if isinstance(source, str | PathLike) else source:
        path = Path(pattern).expanduser()
        if path.is_dir():
            raise DataError(f"'{pattern}' is a folder. Name a file in it, or a pattern such as '{path / '*.jsonl'}'.")
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        matches = [match for match in matches if match.is_file()]
        if not matches:
            beside = [file.name for file in path.parent.glob("*.json*")][:20]
            hint = suggest(path.name, beside) if beside else f"Relative paths start from {Path.cwd()}."
            raise DataError(f"no file matches '{pattern}'. {hint}")
        files += matches
    return files


def read_rows(source: Any, name: str) -> Iterator[Row]:
    """The rows of files, or of any iterable of mappings, which messages will call `name`."""
    is_list_of_paths = isinstance(source, list | tuple) and source and isinstance(source[0], str | PathLike)
    if isinstance(source, str | PathLike) or is_list_of_paths:
        for path in find_files(source):
            yield from _read_file(path)
    else:
        for number, fields in enumerate(source, 1):
            yield Row(f"{name}, row {number}", fields)


def _read_file(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        head = list(_first_lines(file, 2))
        filled = [line.strip() for line in head if line.strip()]
        if not filled:
            raise DataError(f"{path}: the file is empty. It should hold a JSON list of rows, or one row a line.")
        if not any(line.startswith(("{", "[")) for line in filled):
            raise DataError(f"{path}: this is not JSON. Save it as a JSON list of rows, or as one JSON object a line.")
        spans_lines = filled[0].startswith("{") and not filled[0].endswith("}") and not filled[-1].startswith('{"')
        if filled[0].startswith("[") or filled[0] == "{" or (spans_lines and len(filled) > 1):
            yield from _read_document("".join(head) + file.read(), path)
        else:
            yield from _read_lines(itertools.chain(head, file), path)


def _first_lines(lines: Iterable[str], filled: int) -> Iterator[str]:
    for line in lines:
        yield line
        filled -= bool(line.strip())
        if not filled:
            return


def _read_lines(lines: Iterable[str], path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        # Files joined with `cat` have byte-order marks in the middle.
        if text := line.lstrip("\ufeff").rstrip():
            try:
                yield Row(f"{path}, line {number}", _DECODER.decode(text))
            except (ValueError, RecursionError) as error:
                yield Row(f"{path}, line {number}", None, _describe(error))


def _read_document(text: str, path: Path) -> Iterator[Row]:
    """The rows of a JSON list, or of objects that follow one another over several lines each."""

    def skip_space(position: int) -> int:
        space = _SPACE.match(text, position)
        assert space is not None
        return space.end()

    position = skip_space(0)
    in_list = text[position] == "["
    position = skip_space(position + in_list)
    line, counted, number = 1, 0, 0
    try:
        while not text.startswith("]", position) if in_list else position < len(text):
            line, counted, number = line + text.count("\n", counted, position), position, number + 1
            fields, position = _DECODER.raw_decode(text, position)
            yield Row(f"{path}, row {number} (line {line})", fields)
            position = skip_space(position)
            if in_list and text.startswith(",", position):
                position = skip_space(position + 1)
            elif in_list and not text.startswith("]", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
        if in_list and skip_space(position + 1) < len(text):
            raise json.JSONDecodeError("More follows the list of rows", text, skip_space(position + 1))
    except (ValueError, RecursionError) as error:
        # Nothing marks where the next row begins, so the rest of the file cannot be read either.
        raise DataError(f"{path}, line {getattr(error, 'lineno', line)}: {_describe(error)}") from None


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        where = f"column {error.colno}, at {excerpt(error.doc, error.pos)}"
        return f"not valid JSON ({error.msg}, {where}). Check its quotes, commas and brackets, and remove comments."
    if isinstance(error, _RepeatedKey):
        return f"field '{error}' is given twice. Keep one."
    return "the row is nested too deeply or holds a number too long to read. Simplify it."
