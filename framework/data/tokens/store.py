"""Stores tokenized rows in a memory-mapped Arrow file, with one record for each row of a source, kept or not."""

import dataclasses
import itertools
import json
import re
import zlib
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from framework.data.counts import LeftOut
from framework.data.example import Example, RowFlag, TokenSequence
from framework.data.images.picture import ImageForm, Picture, PlacedImage
from framework.data.rows import COLUMN_TYPES, column_values
from framework.data.targets import ClassLabels, Feedback, TextRelations


class Fate(IntEnum):
    """What became of a row: it was kept, or dropped as malformed, too long, masked by its flags or labelled false."""

    KEPT = 0
    BAD = 1
    LONG = 2
    MASKED = 3
    UNDESIRABLE = 4

    @property
    def reason(self) -> LeftOut:
        """How a run's counts call a row with this fate, which is not `KEPT`."""
        reasons = {
            Fate.BAD: LeftOut.MALFORMED,
            Fate.LONG: LeftOut.TOO_LONG,
            Fate.MASKED: LeftOut.MASKED,
            Fate.UNDESIRABLE: LeftOut.UNDESIRABLE,
        }
        return reasons[self]


@dataclass(frozen=True)
class Dropped:
    """A row that is left out of its data set. `row` and `place` mean what they do in `Example`.

    Attributes:
        reason: What is wrong with the row, and the fix.
    """

    row: int
    place: str
    reason: str
    fate: Fate = Fate.BAD


_SCHEMA = pa.schema(
    {
        "fate": pa.int8(),
        "metadata": pa.large_string(),  # A JSON object.
        "input_ids": pa.large_binary(),  # All sequences of the row end to end, as little-endian int32.
        "trained": pa.large_binary(),
        "weights": pa.large_binary(),  # As little-endian float32. It is empty if no sequence has any.
        "images": pa.large_list(pa.large_binary()),  # The bytes of each image in "metadata" that has no file.
        **{name: pa.from_numpy_dtype(dtype) for name, dtype in COLUMN_TYPES.items()},
    }
)
_ZERO_COLUMNS = {name: dtype(0).item() for name, dtype in COLUMN_TYPES.items()}
# A new field of `Example` is stored under its name with no change here, unless JSON loses its type. The row's number
# depends on other rows, so it is not stored.
_JSON_FIELDS = [field.name for field in dataclasses.fields(Example) if field.name not in ("row", "place", "answers")]
_TARGET_CLASSES = {kind.__name__: kind for kind in (ClassLabels, Feedback, TextRelations)}
_TARGET_FIELDS = {name: [field.name for field in dataclasses.fields(kind)] for name, kind in _TARGET_CLASSES.items()}


def to_batch(outcomes: Iterable[Example | Dropped], source_name: str) -> pa.RecordBatch:
    """Return examples and dropped rows as stored. Places lose the prefix `source_name`, so that the source may move."""
    records: list[dict[str, Any]] = []
    for outcome in outcomes:
        record = _to_record(outcome, source_name)
        if isinstance(outcome, Example) and RowFlag.CONTINUES_ROW in outcome.remarks:
            record["group"] = records[-1]["group"]
        records.append(record)
    return pa.RecordBatch.from_pylist(records, _SCHEMA)


def write_batches(file: IO[bytes], batches: Iterable[pa.RecordBatch]) -> None:
    """Write what `to_batch` has made into one file, which `TokenStore` can read."""
    with pa.ipc.new_file(file, _SCHEMA) as writer:
        for batch in batches:
            writer.write_batch(batch)
    file.flush()


def _to_record(outcome: Example | Dropped, source_name: str) -> dict[str, Any]:
    place = outcome.place.removeprefix(source_name)
    if isinstance(outcome, Dropped):
        return {
            "fate": int(outcome.fate),
            "metadata": json.dumps({"place": place, "reason": outcome.reason}),
            **dict.fromkeys(("input_ids", "trained", "weights"), b""),
            "images": [],
            **_ZERO_COLUMNS,
            # Rows that were dropped for one reason, apart from its numbers, are reported together.
            "group": zlib.crc32(re.sub(r"\d[\d,]*", "", outcome.reason).encode(errors="replace")),
        }
    sequences = outcome.sequences
    fields = {name: getattr(outcome, name) for name in _JSON_FIELDS}
    if outcome.targets is not None:
        kind = type(outcome.targets).__name__
        fields["targets"] = [kind, *[getattr(outcome.targets, name) for name in _TARGET_FIELDS[kind]]]
    metadata = {"place": place, "lengths": [list(map(len, answer)) for answer in outcome.answers], "fields": fields}
    images = list(dict.fromkeys(image for sequence in sequences for image in sequence.images))
    if images:
        metadata["images"] = [
            [one.picture.digest, one.picture.size, one.picture.name, astuple(one.form)] for one in images
        ]
        metadata["shown"] = [list(map(images.index, sequence.images)) for sequence in sequences]
    weights = []
    if any(sequence.weights is not None for sequence in sequences):
        weights = [sequence.trained if sequence.weights is None else sequence.weights for sequence in sequences]
    return {
        "fate": int(Fate.KEPT),
        "metadata": json.dumps(metadata),
        "input_ids": _joined([sequence.input_ids for sequence in sequences], "<i4"),
        "trained": _joined([sequence.trained for sequence in sequences], "?"),
        "weights": _joined(weights, "<f4"),
        "images": [image.picture.data for image in images],
        **column_values(outcome),
    }


def _joined(arrays: Iterable[np.ndarray], dtype: str) -> bytes:
    return b"".join([np.ascontiguousarray(array, dtype).data for array in arrays])


class TokenStore:
    """Reads a file that `write_batches` wrote. It keeps no file open, and stays readable if the file is deleted.

    Places begin with `source_name`, and the paths of images start at `image_folder`.
    """

    def __init__(self, path: Path | str, source_name: str, image_folder: str = "") -> None:
        self.source_name = source_name
        self.image_folder = image_folder
        with pa.memory_map(str(path)) as mapped:
            table = pa.ipc.open_file(mapped).read_all()
        self._columns = dict(zip(table.column_names, table.columns, strict=True))

    def __len__(self) -> int:
        return len(self._columns["fate"])

    def column(self, name: str) -> np.ndarray:
        """Return "fate", or a column of `COLUMN_TYPES`, for all rows."""
        return self._columns[name].to_numpy()

    def dropped(self, index: int, number: int) -> Dropped:
        """Return the record at `index`, whose fate is not `KEPT`, with `number` as its row number in the data set."""
        metadata = json.loads(self._cell("metadata", index))
        return Dropped(
            number, self.source_name + metadata["place"], metadata["reason"], Fate(self._cell("fate", index))
        )

    def example(self, index: int, number: int) -> Example:
        """Return the record at `index`, whose fate is `KEPT`, with `number` as its row number in the data set."""
        metadata = json.loads(self._cell("metadata", index))
        weights = self._cell("weights", index)
        joined = TokenSequence(
            np.frombuffer(self._cell("input_ids", index), "<i4").astype(np.int32),
            np.frombuffer(self._cell("trained", index), bool).copy(),
            np.frombuffer(weights, "<f4").astype(np.float32) if weights else None,
        )
        fields = metadata["fields"]
        fields["remarks"] = RowFlag(fields["remarks"])
        if fields["targets"] is not None:
            kind, per_answer, *others = fields["targets"]
            fields["targets"] = _TARGET_CLASSES[kind](tuple(per_answer), *others)
        answers = _split_answers(joined, metadata["lengths"])
        if "images" in metadata:
            images = list(map(self._image, metadata["images"], self._cell("images", index)))
            shown = (tuple(images[number] for number in numbers) for numbers in metadata["shown"])
            answers = [[replace(sequence, images=next(shown)) for sequence in answer] for answer in answers]
        return Example(number, self.source_name + metadata["place"], answers, **fields)

    def _image(self, described: list[Any], data: bytes | None) -> PlacedImage:
        digest, size, name, stored_form = described
        form = ImageForm(*stored_form)
        picture = Picture(digest, tuple(size), name, self.image_folder, data)
        return PlacedImage(picture, replace(form, grid=tuple(map(tuple, form.grid))))

    def _cell(self, name: str, index: int) -> Any:
        return self._columns[name][index].as_py()


def _split_answers(joined: TokenSequence, lengths: list[list[int]]) -> list[list[TokenSequence]]:
    bounds = itertools.accumulate(itertools.chain.from_iterable(lengths), initial=0)
    sequences = (joined[start:end] for start, end in itertools.pairwise(bounds))
    return [list(itertools.islice(sequences, len(answer))) for answer in lengths]
