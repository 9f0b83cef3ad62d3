"""Measures Parquet and Arrow data before it is expanded. A few stored bytes can stand for gigabytes in either."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from framework.core.limits import MAX_ROW_BYTES, MAX_VALUES, TOO_LONG, TOO_MANY

if TYPE_CHECKING:
    from pyarrow.parquet import RowGroupMetaData

# A run of equal or missing values takes no room in a file, and each of them takes at least a pointer once read.
_BYTES_PER_VALUE = 8
# The numbers of fields in Arrow's File.fbs and Message.fbs.
_FOOTER_DICTIONARIES = 2
_FOOTER_BATCHES = 3
_MESSAGE_HEADER = 2
_DICTIONARY_DATA = 1
_BATCH_NODES = 1
_BATCH_BUFFERS = 2
_BATCH_COMPRESSION = 3
_FILE_END = struct.Struct("<i6s")  # The length of the footer, and the format's name.

_TEXTS = pa.string(), pa.large_string(), pa.binary(), pa.large_binary()
_TEXT_VIEWS = pa.string_view(), pa.binary_view()
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType


def row_group_bytes(group: "RowGroupMetaData") -> int:
    """Return about how much memory a Parquet row group takes, with each text that its rows repeat counted once."""
    columns = map(group.column, range(group.num_columns))
    return sum(max(column.total_uncompressed_size, _BYTES_PER_VALUE * column.num_values) for column in columns)


@dataclass(frozen=True)
class _Table:
    """A table of the FlatBuffer in which Arrow describes a message. pyarrow tells a batch's size only by reading it."""

    data: bytes
    start: int = 0

    def child(self, field: int) -> "_Table":
        return self.at(self.position_of(field))

    def at(self, pointer: int) -> "_Table":
        return _Table(self.data, pointer + self._read("<I", pointer))

    def position_of(self, field: int) -> int:
        """Return where a field is stored, or 0 if the table lacks it."""
        directory = self.start - self._read("<i", self.start)
        entry = 4 + 2 * field
        offset = self._read("<H", directory + entry) if entry < self._read("<H", directory) else 0
        return offset and self.start + offset

    def first_numbers(self, field: int, item_bytes: int) -> list[int]:
        """Return the 64-bit number with which each struct of a vector begins."""
        if not self.position_of(field):
            return []
        vector = self.child(field).start
        return [self._read("<q", vector + 4 + index * item_bytes) for index in range(self._read("<I", vector))]

    def _read(self, form: str, position: int) -> int:
        return struct.unpack_from(form, self.data, position)[0]


def file_messages(source: IO[bytes]) -> Iterator[pa.Message]:
    """Yield the messages that the footer of an Arrow file lists, without decompressing them."""
    end = source.seek(-_FILE_END.size, 2)
    length, _ = _FILE_END.unpack(source.read(_FILE_END.size))
    source.seek(end - length)
    footer = _Table(source.read(length)).at(0)
    for field in (_FOOTER_DICTIONARIES, _FOOTER_BATCHES):
        for offset in footer.first_numbers(field, item_bytes=24):
            source.seek(offset)
            yield pa.ipc.read_message(source)


def message_bytes(message: pa.Message) -> int:
    """Return about how much memory the batch or dictionary in an Arrow message takes."""
    if message.type not in ("record batch", "dictionary"):
        return 0
    batch = _Table(message.metadata.to_pybytes()).at(0).child(_MESSAGE_HEADER)
    if message.type == "dictionary":
        batch = batch.child(_DICTIONARY_DATA)
    size = message.body.size
    if batch.position_of(_BATCH_COMPRESSION):
        # Each buffer begins with its decompressed length. An empty one shares its offset with the next.
        starts = {start for start in batch.first_numbers(_BATCH_BUFFERS, item_bytes=16) if start < size}
        size = max(size, sum(max(0, struct.unpack_from("<q", message.body, start)[0]) for start in starts))
    return max(size, _BYTES_PER_VALUE * sum(batch.first_numbers(_BATCH_NODES, item_bytes=16)))


def limit_exceeded_by(rows: pa.RecordBatch) -> str | None:
    """Return the limit of one row that these rows would exceed together as Python values, or None."""
    pending = list(rows.columns)
    values = rows.num_rows * rows.num_columns
    size = 0
    while pending and values <= MAX_VALUES:
        array = pending.pop()
        if isinstance(array, pa.ExtensionArray):
            pending.append(array.storage)
        elif isinstance(array, pa.StructArray):
            values += len(array) * array.type.num_fields
            pending += array.flatten()
        elif isinstance(array, pa.MapArray):
            pending.append(pa.ListArray.from_arrays(array.offsets, array.values))
        elif isinstance(array.type, _LISTS):
            values += pc.sum(pc.list_value_length(array), min_count=0).as_py()
            pending += [array.flatten()] if values <= MAX_VALUES else []
        else:
            size += _text_bytes(array)
    return TOO_MANY if values > MAX_VALUES else TOO_LONG if size > MAX_ROW_BYTES else None


def _text_bytes(array: pa.Array) -> int:
    if array.type in _TEXTS:
        return pc.sum(pc.binary_length(array), min_count=0).as_py()
    if isinstance(array, pa.DictionaryArray) and array.dictionary.type in _TEXTS:
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices), min_count=0).as_py()
    if array.type in _TEXT_VIEWS and len(array):  # A view has four numbers, of which the first is its length.
        lengths = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)[::4]
        return int(lengths[array.is_valid().to_numpy(zero_copy_only=False)].sum())
    if isinstance(array, pa.DictionaryArray | pa.RunEndEncodedArray | pa.UnionArray):
        return array.nbytes * (len(array) - 1)  # Any other row may repeat the largest value.
    return 0
