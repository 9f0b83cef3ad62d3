"""Reads the rows of data files. The content decides how, not the extension."""

import gzip
import itertools
from collections.abc import Iterator
from os import PathLike
from typing import Any

from framework.core.config.data_entries import find_files
from framework.core.errors import DataError, first_line
from framework.core.files import open_bytes
from framework.data.readers.json_rows import looks_like_json, read_json_rows
from framework.data.readers.row import FieldNames, Row, TextFile, bounded_lines
from framework.data.readers.table import MAX_TITLE_LINES, find_table, read_table

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"ARRO": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"%PDF": "a PDF",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zX": "compressed with xz",
}


def read_rows(source: Any, name: str, names: FieldNames | None = None) -> Iterator[Row]:
    """The rows of files, or of any iterable of mappings, which messages will call `name`.

    `names` tell a table's header from its data.
    """
    is_list_of_paths = isinstance(source, list | tuple) and source and isinstance(source[0], str | PathLike)
    if isinstance(source, str | PathLike) or is_list_of_paths:
        for path in find_files(source):
            yield from read_file(TextFile(path), names or FieldNames())
    else:
        for number, fields in enumerate(source, 1):
            yield Row(f"{name}, row {number}", fields)


def read_file(path: TextFile, names: FieldNames) -> Iterator[Row]:
    with open_bytes(path.path) as raw:
        magic = raw.read(4)
        if magic == b"PAR1":
            yield from _read_parquet(raw, path)
            return
    if magic in _OTHER_FORMATS:
        raise DataError(f"{path}: this is {_OTHER_FORMATS[magic]}. Save its rows as CSV, JSON Lines or Parquet.")
    with path.open() as file:
        head = list(itertools.islice((line for line in bounded_lines(file) if line.strip()), MAX_TITLE_LINES + 2))
    if not head:
        raise DataError(f"{path}: the file is empty. It should hold rows as JSON, CSV, TSV or Parquet.")
    if looks_like_json(head[:2], path.suffix in (".json", ".jsonl")):
        yield from read_json_rows(path, head[:2])
    elif table := find_table(path, head, names):
        yield from read_table(path, table)
    elif path.suffix in (".txt", ".text") and "text" in names.ours:
        with path.open() as file:
            lines = (
                (number, line.removesuffix("\n")) for number, line in enumerate(bounded_lines(file), 1) if line.strip()
            )
            yield from (Row(f"{path}, line {number}", {"text": line}) for number, line in lines)
    else:
        raise DataError(
            f"{path}: this is not JSON, and its first line, {head[0].strip()[:80]!r}, is not a header with a known "
            'field. Map our fields to its columns, as in dataset.columns={"text": "Body"}, or, if it has no header, '
            'name its columns in order: dataset.columns=["sentence1", "sentence2", "score"].'
        )


def _read_parquet(raw: Any, path: TextFile) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        # A Parquet file is read from its end, where a gzip stream cannot seek.
        source = pyarrow.BufferReader(b"PAR1" + raw.read()) if isinstance(raw, gzip.GzipFile) else raw
        batches = pyarrow.parquet.ParquetFile(source).iter_batches(1024)
        for number, fields in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Row(f"{path}, row {number}", fields)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path}: the Parquet data is damaged ({first_line(error)}). Copy the file again.") from None
