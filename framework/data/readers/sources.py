"""Finds the sources of a data set's rows: files, data sets on a hub, or rows in memory."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from framework.config.data_entries import DataEntry, entries_of
from framework.core import DataError, UserError, first_line, missing_extra
from framework.core.files import open_bytes
from framework.core.hub import locate
from framework.data.readers.files import read_file, read_rows
from framework.data.readers.row import DataFile, FieldNames, Row


@dataclass(frozen=True)
class Source:
    """One file, hub data set or collection of rows in memory. Each source is tokenized and cached separately.

    Attributes:
        name: The prefix of its rows' places.
        read: Takes the fields to expect, and yields the rows.
        identity: Returns a hash of the content, or None if there is none, in which case the tokens are not cached.
        weight: How many times each row is seen in an epoch.
        has_plain_rows: Whether its rows are known to hold only values that can be sent to another process.
        max_rows: How many of its usable rows are taken, or None for all.
    """

    name: str
    read: Callable[[FieldNames], Iterator[Row]]
    identity: Callable[[], str | None] = lambda: None
    weight: float = 1.0
    has_plain_rows: bool = False
    max_rows: int | None = None


def sources_of(given: object, key: str, encoding: str | None = None) -> list[Source]:
    """Return the sources of a data set.

    Args:
        given: The config's value for the data set, or the rows themselves.
        key: The config key of the data set, such as "dataset.train".
        encoding: The encoding of files whose entry names none.
    """
    entries = entries_of(given, key)
    if entries is None:
        return [_memory_source(given, key)]
    sources = []
    for entry in entries:
        if entry.is_on_hub:
            sources.append(_memory_source(_load_from_hub(entry, key), entry.name_or_path, entry.weight, entry.max_rows))
            continue
        for path in entry.files(key):
            file = DataFile(path, entry.encoding or encoding, entry.sample_by, entry.sheet)
            read = partial(_read_unchanged, file, _stamp(file))
            sources.append(Source(str(file), read, partial(_file_identity, file), entry.weight, True, entry.max_rows))
    return sources


def _memory_source(rows: object, name: str, weight: float = 1.0, max_rows: int | None = None) -> Source:
    return Source(
        name,
        partial(read_rows, rows, name),
        partial(_memory_identity, rows),
        weight,
        has_plain_rows=_memory_identity(rows) is not None,
        max_rows=max_rows,
    )


def _memory_identity(rows: object) -> str | None:
    """Return the hash that the library `datasets` keeps of what a `Dataset` was made from, or None for other rows."""
    # The library is optional and slow to import, and no `Dataset` can exist before it is loaded.
    dataset_class = getattr(sys.modules.get("datasets"), "Dataset", None)
    # A subclass is left out, because it may change the rows as they are read, which the hash would not show.
    return getattr(rows, "_fingerprint", None) if type(rows) is dataset_class else None


def _stamp(file: DataFile) -> tuple[int, ...] | None:
    """Return what changes whenever a file is written, or None if it is no ordinary file."""
    if not file.path.is_file():
        return None
    status = file.path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _read_unchanged(file: DataFile, stamp: tuple[int, ...] | None, names: FieldNames) -> Iterator[Row]:
    """Yield a file's rows, and then refuse them if it has changed since `stamp`, which is older than its hash."""
    yield from read_file(file, names)
    if _stamp(file) != stamp:
        raise DataError(f"{file}: it changed while it was being read. Run again when nothing is writing to it.")


def _file_identity(file: DataFile) -> str:
    with open_bytes(file.path) as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return repr((digest, file.suffix, file.encoding, file.sample_by, file.sheet))


def _load_from_hub(entry: DataEntry, key: str) -> object:
    try:
        import datasets
    except ImportError:
        raise DataError(
            f"{key}: '{entry.name_or_path}' is no file, and {missing_extra('a data set on a hub', 'datasets')}"
        ) from None
    if entry.split is None and key != "dataset.train":
        raise DataError(f'{key}: name the split of \'{entry.name_or_path}\': {{"name_or_path": ..., "split": "test"}}.')
    try:
        found = locate(entry.name_or_path, entry.revision, entry.hub, "dataset")
    except UserError as error:
        raise DataError(f"{key}: '{entry.name_or_path}' is no file here, and {error}") from None
    try:
        return datasets.load_dataset(found.path, entry.subset, split=entry.split or "train", revision=found.pinned)
    except (OSError, RuntimeError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise DataError(
            f"{key}: cannot load the data set '{entry.name_or_path}' ({first_line(error)}) Check its subset and split."
        ) from None
