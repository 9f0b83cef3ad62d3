"""Stores tokenized rows in a memory-mapped Arrow file, with one record for each row of a source, kept or not."""

import dataclasses
import json
import mmap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import IO, Any

import numpy as np
import pyarrow as pa

from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.rows import COLUMN_TYPES, column_values


class Fate(IntEnum):
    """What became of a row: it was kept, or dropped because it is malformed or too long."""

    KEPT = 0
    BAD = 1
    LONG = 2


@dataclass(frozen=True)
class Dropped:
    """A row that is left out of its data set. `row` and `place` mean what they do in `Example`."""

    row: int
    place: str
    reason: str
    """What is wrong with the row, and the fix."""
    fate: Fate = Fate.BAD


_SCHEMA = pa.schema(
    {
        "fate": pa.int8(),
        "metadata": pa.large_string(),  # A JSON object.
        "input_ids": pa.large_binary(),  # All sequences of the row end to end, as little-endian int32.
        "trained": pa.large_binary(),
        **{name: pa.from_numpy_dtype(dtype) for name, dtype in COLUMN_TYPES.items()},
    }
)
_ZERO_COLUMNS = {name: dtype(0).item() for name, dtype in COLUMN_TYPES.items()}
# A new field of `Example` is stored under its name with no change here, unless JSON loses its type. The row's number
# and `borrowed` depend on other rows, so they are not stored.
_JSON_FIELDS = [
    field.name for field in dataclasses.fields(Example) if field.name not in ("row", "place", "answers", "borrowed")
]
_TYPES_LOST_IN_JSON: dict[str, Callable[[Any], Any]] = {"desirable": tuple, "keys": tuple, "remarks": RowFlag}


def write_rows(file: IO[bytes], batches: Iterable[list[Example | Dropped]], source_name: str) -> None:
    """Write a store. Places are stored without the prefix `source_name`, so the store outlives a move of its source."""
    with pa.ipc.new_file(file, _SCHEMA) as writer:
        for batch in batches:
            writer.write_batch(pa.RecordBatch.from_pylist([_to_record(row, source_name) for row in batch], _SCHEMA))
    file.flush()


def _to_record(row: Example | Dropped, source_name: str) -> dict[str, Any]:
    place = row.place.removeprefix(source_name)
    if isinstance(row, Dropped):
        return {
            "fate": int(row.fate),
            "metadata": json.dumps({"place": place, "reason": row.reason}),
            "input_ids": b"",
            "trained": b"",
            **_ZERO_COLUMNS,
        }
    metadata = {
        "place": place,
        "lengths": [list(map(len, answer)) for answer in row.answers],
        "fields": {name: getattr(row, name) for name in _JSON_FIELDS},
    }
    return {
        "fate": int(Fate.KEPT),
        "metadata": json.dumps(metadata),
        "input_ids": b"".join(sequence.input_ids.astype("<i4").tobytes() for sequence in row.sequences),
        "trained": b"".join(sequence.trained.tobytes() for sequence in row.sequences),
        **column_values(row),
    }


class TokenStore:
    """Reads a file that `write_rows` wrote. It stays readable after `file` is closed or deleted."""

    def __init__(self, file: IO[bytes], source_name: str) -> None:
        self.source_name = source_name
        reader = pa.ipc.open_file(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        self._table = reader.read_all()
        self._columns = dict(zip(self._table.column_names, self._table.columns, strict=True))

    def __len__(self) -> int:
        return self._table.num_rows

    def column(self, name: str) -> np.ndarray:
        """Return "fate", or a column of `COLUMN_TYPES`, for all rows."""
        return self._columns[name].to_numpy()

    def row(self, index: int, number: int) -> Any:
        """Return the `Example` or `Dropped` at `index`, with `number` as its row number in the data set."""
        fate, metadata, input_ids, trained = (
            self._columns[name][index].as_py() for name in ("fate", "metadata", "input_ids", "trained")
        )
        metadata = json.loads(metadata)
        place = self.source_name + metadata["place"]
        if fate != Fate.KEPT:
            return Dropped(number, place, metadata["reason"], Fate(fate))
        joined = TokenSequence(np.frombuffer(input_ids, "<i4").astype(np.int32), np.frombuffer(trained, bool).copy())
        fields = metadata["fields"]
        for name, restore_type in _TYPES_LOST_IN_JSON.items():
            fields[name] = restore_type(fields[name])
        return Example(number, place, _split_answers(joined, metadata["lengths"]), **fields)


def _split_answers(joined: TokenSequence, lengths: list[list[int]]) -> list[list[TokenSequence]]:
    answers = []
    start = 0
    for answer_lengths in lengths:
        sequences = []
        for length in answer_lengths:
            sequences.append(joined[start : start + length])
            start += length
        answers.append(sequences)
    return answers
