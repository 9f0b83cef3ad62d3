"""Where a data set's rows come from: files, data sets on a hub, or rows in memory."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from framework.core.config.data_entries import DataEntry, entries_of, find_files
from framework.core.errors import DataError, UserError, first_line
from framework.core.files import open_bytes
from framework.core.hub import locate
from framework.data.readers.files import read_file, read_rows
from framework.data.readers.row import FieldNames, Row, TextFile


@dataclass(frozen=True)
class Source:
    name: str
    """How the places of its rows begin."""
    read: Callable[[FieldNames], Iterator[Row]]
    identity: Callable[[], str | None] = lambda: None
    """A hash of its content, if it has one."""
    weight: float = 1.0


def sources_of(given: Any, key: str, encoding: str | None = None) -> list[Source]:
    """`key` is the config's for the data set, and `encoding` that of files that name none."""
    entries = entries_of(given, key)
    if entries is None:
        return [_in_memory(given, key)]
    sources = []
    for entry in entries:
        if entry.is_on_hub:
            sources.append(_in_memory(_from_hub(entry, key), entry.name_or_path, entry.weight))
            continue
        for file in (TextFile(path, entry.encoding or encoding) for path in find_files(entry.name_or_path)):
            sources.append(Source(str(file), partial(read_file, file), partial(_digest, file), entry.weight))
    return sources


def _in_memory(rows: Any, name: str, weight: float = 1.0) -> Source:
    # The library `datasets` keeps a hash of what a `Dataset` was made from.
    is_hashed = type(rows).__module__ == "datasets.arrow_dataset"
    return Source(name, partial(read_rows, rows, name), lambda: rows._fingerprint if is_hashed else None, weight)


def _digest(file: TextFile) -> str:
    with open_bytes(file.path) as raw:
        return repr((hashlib.file_digest(raw, "sha256").hexdigest(), file.suffix, file.encoding))


def _from_hub(entry: DataEntry, key: str) -> Any:
    try:
        import datasets
    except ImportError:
        raise DataError(
            f"{key}: '{entry.name_or_path}' is no file, and hub data sets need: pip install datasets"
        ) from None
    if entry.split is None and key != "dataset.train":
        raise DataError(f'{key}: name the split of \'{entry.name_or_path}\': {{"name_or_path": ..., "split": "test"}}.')
    try:
        place = locate(entry.name_or_path, entry.revision, entry.hub, "dataset")
    except UserError as error:
        raise DataError(f"{key}: '{entry.name_or_path}' is no file here, and {error}") from None
    try:
        return datasets.load_dataset(place.path, entry.subset, split=entry.split or "train", revision=place.pinned)
    except (OSError, RuntimeError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise DataError(
            f"{key}: cannot load the data set '{entry.name_or_path}' ({first_line(error)}) Check its subset and split."
        ) from None
