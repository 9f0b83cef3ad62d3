"""Reads Parquet and Arrow files and tables in memory, and undoes what their columns' types have done to nested values.

A column has one type for all its rows. So each object has gained the keys of all others as nulls, and a whole number
has become a float if any other is one. A template would write both into a tool call.
"""

import itertools
import json
import shutil
import struct
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from framework.core import DataError, first_line
from framework.core.files import writing
from framework.core.limits import (
    FREE_EXPANSION_BYTES,
    MAX_CHARACTERS,
    TOO_COMPRESSED,
    TOO_DEEP,
    TOO_MANY,
    expands_too_much,
    spells_too_many_values,
)
from framework.data.readers.arrow_sizes import file_messages, limit_exceeded_by, message_bytes, row_group_bytes
from framework.data.readers.row import DataFile, Row

_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_TEXTS = "STRING", "NONE"  # The logical types of texts and of plain bytes.
_BATCH_ROWS = 1024
_DEEPEST_IMAGE = 6  # As in messages[0].content[0].image_url.url.
_ROWS_WITH_IMAGES = 16
_MAX_EXACT_FLOAT = 2**53

Restore = Callable[[Any], object]


@dataclass(frozen=True)
class _Unread:
    """Stands in for the fields of a row that cannot be read."""

    problem: str


def is_columnar(stream: BufferedReader) -> bool:
    """Return whether a buffered stream holds Parquet or Arrow data."""
    return stream.peek(len(_ARROW_FILE)).startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM))


def read_columnar(stream: BufferedReader, file: DataFile) -> Iterator[Row]:
    """Yield the rows of a stream for which `is_columnar` holds."""
    start = stream.peek(len(_ARROW_FILE))
    number = 0
    kind = "Parquet" if start.startswith(_PARQUET) else "Arrow"
    try:
        with _seekable(stream, file) as source:
            batches = _parquet_batches(source, file) if kind == "Parquet" else _arrow_batches(source, file)
            for number, fields in enumerate(_records(batches), 1):
                yield _row(f"{file}, row {number}", fields)
    except MemoryError:
        raise DataError(f"{file}: the rows after row {number} are too large for the memory. Split them.") from None
    except (pa.ArrowException, EOFError, OSError, ValueError, struct.error) as error:
        raise DataError(f"{file}: the {kind} data is damaged ({first_line(error)}). Copy the file again.") from None


def read_memory(rows: object, name: str) -> Iterator[Row]:
    """Yield the rows of a table in memory, or of any iterable of mappings. `name` begins their places."""
    for number, fields in enumerate(_records_in_memory(rows), 1):
        yield _row(f"{name}, row {number}", fields)


def _row(place: str, fields: object) -> Row:
    return Row(place, None, fields.problem) if isinstance(fields, _Unread) else Row(place, fields)


def _records_in_memory(rows: Any) -> Iterable[object]:
    """Return the rows of a DataFrame, an Arrow table or a `datasets.Dataset` as mappings. Others stay as they are."""
    library = type(rows).__module__.partition(".")[0]
    if library == "pandas":
        cells = rows.astype(object).where(rows.notna(), None).itertuples(index=False, name=None)
        return (dict(zip(rows.columns, map(_from_pandas, row), strict=True)) for row in cells)
    if library == "datasets" and isinstance(rows, Mapping):
        raise DataError(f"the data set has the splits {', '.join(rows)}. Give one of them, as in dataset['train'].")
    if library == "datasets" and _stores_images(rows):
        # Their files' bytes are smaller than decoded pixels, and a damaged one then fails only its own row.
        tables = rows.with_format("arrow", rows.format["columns"]).iter(_ROWS_WITH_IMAGES)
        return _records(batch for table in tables for batch in table.to_batches())
    if library == "datasets" and getattr(rows, "features", None):
        return map(_restorer_of_rows(rows.features.arrow_schema, parses_json=False), rows)
    if hasattr(rows, "__arrow_c_stream__"):
        return _records(pa.RecordBatchReader.from_stream(rows))
    return rows if isinstance(rows, list | tuple) else map(_as_it_is_now, rows)


def _as_it_is_now(value: object, depth: int = _DEEPEST_IMAGE) -> object:
    """Copy a row and its images. Rows are used in batches, and a generator may refill one object for each."""
    if depth and type(value) is dict:
        return {key: _as_it_is_now(inner, depth - 1) for key, inner in value.items()}
    if depth and (type(value) is list or type(value) is tuple):
        return type(value)(_as_it_is_now(inner, depth - 1) for inner in value)
    pillow = sys.modules.get("PIL.Image")
    if pillow is not None and isinstance(value, pillow.Image):
        with suppress(AssertionError, OSError, ValueError):  # The row is refused when its image is read.
            return value.copy()
    return value


def _stores_images(dataset: Any) -> bool:
    """Return whether this is a `datasets.Dataset` with images that no transform changes as they are read."""
    is_stored = type(dataset).__name__ == "Dataset" and dataset.format["type"] != "custom"
    return is_stored and "Image(" in repr(dataset.features)


@contextmanager
def _seekable(stream: BufferedReader, file: DataFile) -> Iterator[IO[bytes]]:
    """Yield the stream, or else its content in a temporary file, since these formats are read from their end."""
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile(buffering=0) as copy:
        with writing(Path(tempfile.gettempdir()), f"Set TMPDIR to a folder with room for {file}, decompressed."):
            shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield BufferedReader(copy)


def _limit_expansion(sizes: Iterable[int], file: DataFile) -> None:
    stored = file.path.stat().st_size
    if any(expands_too_much(stored, total) for total in itertools.accumulate(sizes)):
        raise DataError(f"{file}: {TOO_COMPRESSED} If its content is meant, save the rows as JSON Lines.")


def _parquet_batches(source: IO[bytes], file: DataFile) -> Iterator[pa.RecordBatch]:
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(source)
    groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
    _limit_expansion(map(row_group_bytes, groups), file)
    columns = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    texts = [one.path for one in columns if one.physical_type == "BYTE_ARRAY" and one.logical_type.type in _TEXTS]
    # A text that many rows repeat is stored once. Kept so, it cannot fill the memory before a row has been checked.
    sharing = pyarrow.parquet.ParquetFile(source, metadata=metadata, read_dictionary=texts)
    copying = pyarrow.parquet.ParquetFile(source, metadata=metadata)
    for index, group in enumerate(groups):
        size = row_group_bytes(group)
        rows = min(_BATCH_ROWS, MAX_CHARACTERS * group.num_rows // max(1, size))
        reader = sharing
        if size > MAX_CHARACTERS:
            # `sharing` would put every earlier text of the group into each batch. Its first row has the shared ones.
            shared = sum(row.get_total_buffer_size() for row in itertools.islice(sharing.iter_batches(1, [index]), 1))
            if size > 2 * shared:
                reader = copying
                rows = min(rows, FREE_EXPANSION_BYTES // max(1, shared))
        yield from reader.iter_batches(max(1, rows), [index])


def _arrow_batches(source: IO[bytes], file: DataFile) -> Iterable[pa.RecordBatch]:
    is_stream = source.read(len(_ARROW_STREAM)) == _ARROW_STREAM
    source.seek(0)
    if is_stream:
        _limit_expansion(map(message_bytes, pa.ipc.MessageReader.open_stream(source)), file)
        source.seek(0)
        return pa.ipc.open_stream(source)
    reader = pa.ipc.open_file(source)
    _limit_expansion(map(message_bytes, file_messages(source)), file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _records(batches: Iterable[pa.RecordBatch]) -> Iterator[object]:
    for batch in batches:
        restore = _restorer_of_rows(batch.schema, parses_json=True)
        for start in range(0, len(batch), _BATCH_ROWS):
            yield from _bounded_records(batch.slice(start, _BATCH_ROWS), restore)


def _bounded_records(rows: pa.RecordBatch, restore: Restore) -> Iterator[object]:
    """Convert no more rows at a time than together stay within the limits of one."""
    problem = limit_exceeded_by(rows)
    if problem is None:
        for fields in rows.to_pylist(maps_as_pydicts="lossy"):
            try:
                yield restore(fields)
            except OverflowError as error:
                yield _Unread(str(error))
    elif len(rows) == 1:
        yield _Unread(problem)
    else:
        yield from _bounded_records(rows.slice(0, len(rows) // 2), restore)
        yield from _bounded_records(rows.slice(len(rows) // 2), restore)


def _restorer_of_rows(schema: pa.Schema, parses_json: bool) -> Restore:
    restorers = {field.name: _restorer(field.type, parses_json, in_object=False) for field in schema}
    if not any(restorers.values()):
        return lambda row: row
    return lambda row: {name: _apply(restorers.get(name), value) for name, value in row.items()}


def _restorer(kind: pa.DataType, parses_json: bool, in_object: bool) -> Restore | None:
    if isinstance(kind, pa.JsonType):
        return _parsed if parses_json else None
    if pa.types.is_floating(kind) and in_object:
        return _whole_if_it_is
    if pa.types.is_struct(kind):
        inner = {field.name: _restorer(field.type, parses_json, in_object=True) for field in kind}

        def restore_object(value: object) -> object:
            if not isinstance(value, dict):  # `datasets` has decoded it, as it does with a picture.
                return value
            return {key: _apply(inner.get(key), item) for key, item in value.items() if item is not None}

        return restore_object
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    restore_item = _restorer(kind.value_type, parses_json, in_object) if is_list else None
    if restore_item is not None:
        return lambda items: [_apply(restore_item, item) for item in items] if isinstance(items, list) else items
    return None


def _parsed(text: str) -> object:
    if spells_too_many_values(text):
        raise OverflowError(TOO_MANY)
    try:
        return json.loads(text)
    except RecursionError:
        raise OverflowError(TOO_DEEP) from None


def _apply(restore: Restore | None, value: object) -> object:
    return value if restore is None or value is None else restore(value)


def _whole_if_it_is(value: object) -> object:
    if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_EXACT_FLOAT:
        return int(value)
    return value


def _from_pandas(value: object, is_padded: bool = False) -> object:
    # pandas holds a list as an array only if it has come through Arrow, and so has been padded.
    if isinstance(value, np.ndarray):
        return [_from_pandas(item, is_padded=value.dtype == object or is_padded) for item in value.tolist()]
    if is_padded and isinstance(value, dict):
        return {key: _from_pandas(item, is_padded) for key, item in value.items() if item is not None}
    if isinstance(value, np.generic):
        return value.item()
    return _whole_if_it_is(value) if is_padded else value
