"""Reads the rows of data files. A file's content decides its format, not its extension."""

from collections.abc import Iterator
from os import PathLike

from framework.config.data_entries import find_files
from framework.core import DataError
from framework.core.files import archive_kind, open_bytes
from framework.core.limits import MAX_CHARACTERS
from framework.data.readers.bounds import bounded_lines, within_limits
from framework.data.readers.columnar import is_columnar, read_columnar, read_memory
from framework.data.readers.json_rows import looks_like_json, read_json_rows
from framework.data.readers.plain_text import read_plain_text
from framework.data.readers.row import DataFile, EmptyFile, FieldNames, Row
from framework.data.readers.table import MAX_TITLE_LINES, find_table, read_table
from framework.data.readers.workbook import is_workbook, read_workbook

_HEAD_LINE_CHARACTERS = 2**20
_DECOMPRESSED_AT_ONCE = 2**20


def read_rows(source: object, name: str, names: FieldNames | None = None) -> Iterator[Row]:
    """Yield the rows of files, or of data in memory. A row that is past a limit on size has a `problem`.

    Args:
        source: A `DataFile`, which has the options for reading it, a path, a glob pattern, a list of those, a
            DataFrame, or any iterable of mappings.
        name: What messages call data in memory. Files go by their paths.
        names: The fields to expect, usually `RowParser.names`. They tell a table's header from its data.
    """
    return (row for row, _ in within_limits(read_unmeasured(source, name, names or FieldNames())))


def read_unmeasured(source: object, name: str, names: FieldNames) -> Iterator[Row]:
    """Yield the rows that `read_rows` does, for a caller that passes them through `within_limits` itself."""
    paths = [source] if isinstance(source, str | PathLike) else source
    if isinstance(source, DataFile):
        yield from read_file(source, names)
    elif isinstance(paths, list | tuple) and paths and isinstance(paths[0], str | PathLike):
        for path in find_files(paths):
            yield from read_file(DataFile(path), names)
    else:
        yield from read_memory(source, name)


def read_file(file: DataFile, names: FieldNames) -> Iterator[Row]:
    """Yield the rows of a file in any format: Excel, Parquet, Arrow, JSON, CSV, TSV or plain text."""
    if file.sheet is not None or is_workbook(file):
        yield from read_workbook(file, names)
        return
    with open_bytes(file.path) as stream:
        if is_columnar(stream):
            yield from read_columnar(stream, file)
            return
        # A file that is damaged or expands too much is refused before any time has gone into its rows.
        while not stream.seekable() and stream.read(_DECOMPRESSED_AT_ONCE):
            pass
    head = _read_head(file)
    if file.sample_by is not None:
        yield from read_plain_text(file)
    elif looks_like_json(head[:2], file.suffix in (".json", ".jsonl")):
        yield from read_json_rows(file, head[:2])
    elif table := find_table(file, [line[:_HEAD_LINE_CHARACTERS] for line in head], names):
        yield from read_table(file, table)
    elif file.suffix in (".txt", ".text") and "text" in names.expected:
        yield from read_plain_text(file)
    else:
        raise DataError(
            f"{file}: this is not JSON, and its first line, {head[0].strip()[:80]!r}, is not a header with a known "
            f"field. Map our fields to its columns, as in {names.setting.written({'text': 'Body'})}, or, if it has no "
            f"header, name its columns in order: {names.setting.written(['sentence1', 'sentence2', 'score'])}."
        )


def _read_head(file: DataFile) -> list[str]:
    """Return enough of the first non-blank lines to tell the format by: any title, a header and one row."""
    if kind := archive_kind(file.path):
        raise DataError(f"{file}: this is {kind}. Unpack it, and name the data files that it holds.")
    with file.open() as text:
        # The decoder's error would wrongly blame the encoding. Binary formats have a NUL in their header, except PDF.
        start = text.buffer.peek(16)[:16].decode(text.encoding, errors="replace")  # type: ignore[attr-defined]
        if "\0" in start or start.startswith("%PDF"):
            raise DataError(
                f"{file}: this is not text but a binary file, such as a PDF, or an Excel workbook that is compressed "
                "or not in .xlsx format. Save its rows as CSV, JSON Lines, Parquet or .xlsx."
            )
        head = []
        for line in filter(str.strip, bounded_lines(text, file)):
            head.append(line)
            # No title is that long. A list of rows in JSON may be a first line of any length, which is not read on.
            is_long = len(line) > (MAX_CHARACTERS if len(head) == 1 else _HEAD_LINE_CHARACTERS)
            if is_long or len(head) == MAX_TITLE_LINES + 2:
                break
    if not head:
        raise EmptyFile(f"{file}: the file is empty. It should hold rows as JSON, CSV, TSV, Excel or Parquet.")
    return head
