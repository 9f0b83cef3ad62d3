"""Tokenized rows in a memory-mapped Arrow file, with one record for each row of a source, kept or not."""

import json
import mmap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import IO, Any

import numpy as np
import pyarrow as pa

from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.rows import FACTS, facts_of


class Fate(IntEnum):
    KEPT = 0
    BAD = 1
    LONG = 2


@dataclass(frozen=True)
class Dropped:
    row: int
    place: str
    reason: str
    fate: Fate = Fate.BAD


_SCHEMA = pa.schema(
    {
        "fate": pa.int8(),
        "about": pa.large_string(),
        "ids": pa.large_binary(),
        "trained": pa.large_binary(),
        **{name: pa.from_numpy_dtype(dtype) for name, dtype in FACTS.items()},
    }
)
_NO_FACTS = {name: dtype(0).item() for name, dtype in FACTS.items()}


def write_rows(file: IO[bytes], batches: Iterable[list[Example | Dropped]], source: str) -> None:
    """Places are stored without their beginning, `source`, so that the file outlives a move of its source."""
    with pa.ipc.new_file(file, _SCHEMA) as writer:
        for batch in batches:
            writer.write_batch(pa.RecordBatch.from_pylist([_record(row, source) for row in batch], _SCHEMA))
    file.flush()


def _record(row: Example | Dropped, source: str) -> Mapping[str, Any]:
    place = row.place.removeprefix(source)
    if isinstance(row, Dropped):
        return {
            "fate": int(row.fate),
            "about": json.dumps([place, row.reason]),
            "ids": b"",
            "trained": b"",
            **_NO_FACTS,
        }
    shape = [list(map(len, answer)) for answer in row.answers]
    about = place, shape, row.truncated, row.has_target, row.desirable, row.score, row.category, row.keys, row.remarks
    return {
        "fate": int(Fate.KEPT),
        "about": json.dumps(about),
        "ids": b"".join(sequence.input_ids.astype("<i4").tobytes() for sequence in row.sequences),
        "trained": b"".join(sequence.trained.tobytes() for sequence in row.sequences),
        **facts_of(row),
    }


class Store:
    """It stays readable after `file` is closed or deleted."""

    def __init__(self, file: IO[bytes], source: str) -> None:
        self.source = source
        reader = pa.ipc.open_file(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        self._table = reader.read_all()

    def __len__(self) -> int:
        return self._table.num_rows

    def column(self, name: str) -> np.ndarray:
        return self._table[name].to_numpy()

    def row(self, index: int, number: int) -> Any:
        """An `Example` or a `Dropped`, which is given that `number` in its data set."""
        fate, about, ids, trained = (self._table[name][index].as_py() for name in ("fate", "about", "ids", "trained"))
        place, *rest = json.loads(about)
        if fate != Fate.KEPT:
            return Dropped(number, self.source + place, rest[0], Fate(fate))
        shape, truncated, has_target, desirable, score, category, keys, remarks = rest
        whole = TokenSequence(np.frombuffer(ids, "<i4").astype(np.int32), np.frombuffer(trained, bool).copy())
        end = 0
        answers = [[whole[end : (end := end + length)] for length in lengths] for lengths in shape]
        return Example(
            number,
            self.source + place,
            answers,
            truncated,
            has_target,
            tuple(desirable),
            score=score,
            category=category,
            keys=tuple(keys),
            remarks=RowFlag(remarks),
        )
