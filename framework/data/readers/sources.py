"""Finds the sources of a data set's rows: files, data sets on a hub, or rows in memory."""

import hashlib
import os
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

import pyarrow as pa

from framework.config.data_entries import DataEntry, entries_of
from framework.core import DataError, UserError, first_line, missing_extra
from framework.core.hub import locate
from framework.data.readers.beir import DOCUMENT, BeirSplit
from framework.data.readers.files import read_file, read_unmeasured
from framework.data.readers.row import DataFile, FieldNames, Row

if TYPE_CHECKING:
    import datasets

_ROWS_HASHED_AT_ONCE = 256


@dataclass(frozen=True)
class Source:
    """One file, hub data set or collection of rows in memory. Each source is tokenized and cached separately.

    Attributes:
        name: The prefix of its rows' places.
        read: Takes the fields to expect, and yields the rows, which have yet to pass `within_limits`.
        identity: Returns a hash of the content, or None if there is none, in which case the tokens are not cached.
        weight: How many times each row is seen in an epoch.
        has_plain_rows: Whether its rows are known to hold only values that can be sent to another process.
        max_rows: How many of its usable rows are taken, or None for all.
        image_folder: The absolute path of the folder from which its rows' paths of images are taken.
        fetches_images: Whether an image that a row names by its URL is downloaded.
    """

    name: str
    read: Callable[[FieldNames], Iterator[Row]]
    identity: Callable[[], str | None] = lambda: None
    weight: float = 1.0
    has_plain_rows: bool = False
    max_rows: int | None = None
    image_folder: str = field(default_factory=os.getcwd)
    fetches_images: bool = False


def sources_of(
    given: object, key: str, encoding: str | None = None, edition: int = DataFile.edition, fields: Collection[str] = ()
) -> list[Source]:
    """Return the sources of a data set.

    Args:
        given: The config's value for the data set, or the rows themselves.
        key: The config key of the data set, such as "dataset.train".
        encoding: The encoding of files whose entry names none.
        edition: The run's `dataset.rules`.
        fields: The fields that the run's layouts read. They show whether its model can search a corpus.
    """
    entries = entries_of(given, key)
    if entries is None:
        return [_memory_source(given, key)]
    sources = []
    for entry in entries:
        if entry.is_on_hub:
            sources.append(_memory_source(_load_from_hub(entry, key), entry.name_or_path, entry.weight, entry.max_rows))
            continue
        if entry.is_beir:
            if len(entries) > 1 and key != "dataset.train":
                raise DataError(
                    f"{key}: the queries of '{entry.name_or_path}' search its own corpus. Give it a set of its own, as "
                    'in {"val": {"search": ..., "other": ...}}.'
                )
            sources += _beir_sources(entry, key, entry.encoding or encoding, DOCUMENT in fields)
            continue
        for path in entry.files(key):
            file = DataFile(path, entry.encoding or encoding, entry.sample_by, entry.sheet, edition)
            content = _FileContent(file)
            folder = os.path.abspath(path.parent)
            sources.append(
                Source(str(file), content.read, content.identity, entry.weight, True, entry.max_rows, folder)
            )
    return sources


def _beir_sources(entry: DataEntry, key: str, encoding: str | None, is_searched: bool) -> list[Source]:
    """Return the source of a split's queries and, for a search, that of its corpus, which `max_rows` leaves whole."""
    contents = [_FileContent(DataFile(path, encoding)) for path in entry.beir_files(key)]
    corpus, _, qrels = contents
    split = BeirSplit(*(content.read for content in contents))
    is_training = key == "dataset.train"

    def identity(part: str) -> str:
        return repr((part, is_training, [content.identity() for content in contents]))

    read = partial(split.rows, is_training)
    queries = Source(str(qrels.file), read, partial(identity, "queries"), entry.weight, True, entry.max_rows)
    if is_training or not is_searched:
        return [queries]
    return [queries, Source(str(corpus.file), split.corpus_rows, partial(identity, "corpus"), has_plain_rows=True)]


def _memory_source(rows: object, name: str, weight: float = 1.0, max_rows: int | None = None) -> Source:
    read = partial(read_unmeasured, rows, name)
    if not _is_stored_dataset(rows):
        return Source(name, read, weight=weight, max_rows=max_rows)
    return Source(name, read, partial(_dataset_identity, rows), weight, has_plain_rows=True, max_rows=max_rows)


def _is_stored_dataset(rows: object) -> TypeGuard["datasets.Dataset"]:
    """Return whether `rows` is a `datasets.Dataset` that gives the rows that it stores.

    A subclass, or a function given to `set_transform`, may change the rows as they are read.
    """
    # The library is optional and slow to import, and no `Dataset` can exist before it is loaded.
    library = sys.modules.get("datasets")
    if library is None or not isinstance(rows, library.Dataset):
        return False
    return type(rows) is library.Dataset and rows.format["type"] != "custom"


def _dataset_identity(dataset: "datasets.Dataset") -> str:
    """Hash the rows. The library's own fingerprint misses a change in a function or a file that `map` has used."""
    digest = hashlib.sha256(repr((dataset.features, dataset.format)).encode())
    for table in dataset.with_format("arrow").iter(_ROWS_HASHED_AT_ONCE):
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, table.schema.remove_metadata()) as writer:  # That holds the fingerprint.
            writer.write_table(table)
        digest.update(stream.getvalue())
    return digest.hexdigest()


class _FileContent:
    """Hashes and reads a file, and makes sure that the rows are those of the hash."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self._stamp = _stamp(file)
        self._digest: str | None = None

    def identity(self) -> str:
        """Return a hash of the file's bytes, and the options that decide how they are read."""
        self._digest = _digest(self.file)
        file = self.file
        return repr((self._digest, file.suffix, file.encoding, file.sample_by, file.sheet, file.edition))

    def read(self, names: FieldNames) -> Iterator[Row]:
        """Yield the file's rows, and then refuse them if it has changed since it was found or hashed."""
        yield from read_file(self.file, names)
        if _stamp(self.file) != self._stamp or (self._digest is not None and _digest(self.file) != self._digest):
            raise DataError(
                f"{self.file}: it changed while it was being read. Run again when nothing is writing to it."
            )


def _stamp(file: DataFile) -> tuple[int, ...] | None:
    """Return what changes when a file is written, unless its time is set back, or None if it is no ordinary file."""
    if not file.path.is_file():
        return None
    status = file.path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _digest(file: DataFile) -> str:
    """Hash the bytes as they are stored, so that a compressed file is not expanded to look up its tokens."""
    try:
        with file.path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"{file}: cannot read the file ({error.strerror}). Check the path.") from None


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
        dataset = datasets.load_dataset(found.path, entry.subset, split=entry.split or "train", revision=found.pinned)
    except (OSError, RuntimeError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise DataError(
            f"{key}: cannot load the data set '{entry.name_or_path}' ({first_line(error)}) Check its subset and split."
        ) from None
    if found.is_offline and found.pinned and dataset.cache_files:
        # Without its hub, the library takes the copy that it made last, whichever revision was asked for.
        commit = Path(dataset.cache_files[0]["filename"]).parent.name
        if not commit.startswith(found.pinned):
            raise DataError(
                f"{key}: without the hub, the cache gives commit {commit} of '{entry.name_or_path}', which may not be "
                f"its revision '{found.pinned}'. Run again with the hub, or give that commit as the entry's 'revision'."
            )
    return dataset
