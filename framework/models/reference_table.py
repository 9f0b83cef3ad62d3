"""Caches the reference model's log-probability of every label on disk, where later runs find it."""

import hashlib
import itertools
import os
import sqlite3
import time
import uuid
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from framework.core import TrainingError, warn
from framework.core.files import cache_dir, sync
from framework.core.runtime import distributed
from framework.data import Batch, Example, TokenSequence

# This is part of the file name. Raise it when the same weights and tokens would score differently.
FORMAT_VERSION = 1
# A long pass that is killed loses the scores of this many seconds at most.
_SECONDS_BETWEEN_PARTS = 300
# Each part is an open file, so beyond this many the smaller half is merged into the next.
_MOST_PARTS = 64


class ReferenceTable:
    """The scores of one model and precision, with an entry for each sequence, keyed by its tokens and labels.

    They are kept in SQLite files: `path`, and further parts beside it. A part is written once, under another name,
    and never changed. So no reader or writer needs a lock, which would be unsafe on NFS, and the cache may be
    read-only. An entry that fails its checksum counts as missing, and a damaged part is removed.

    A score's last bits depend on the batch that it was computed in. So a run keeps a copy of those that it uses, which
    it reads first when it resumes, whatever the cache holds by then.

    Args:
        weights: The hash that identifies the model, from its `Fingerprint`.
        precision: The precision in which the model is run, such as "bf16".
    """

    def __init__(self, weights: str, precision: str) -> None:
        self.path = cache_dir() / "reference" / f"v{FORMAT_VERSION}-{weights[:32]}-{precision}.sqlite"
        self._parts: dict[Path, sqlite3.Connection] = {}
        self._kept: list[sqlite3.Connection] = []
        self._wanted: set[bytes] = set()
        self._wants_all = False
        self._unsaved = [_temporary()]  # This is a list so that the finalizer sees the latest.
        self._save_at = 0.0
        self._is_writable = True
        self._passes_used: set[str] = set()
        weakref.finalize(self, _close, self._parts.values(), self._unsaved, self._kept)
        self.refresh()

    def refresh(self) -> None:
        """Open the parts that other processes have added."""
        for path in [self.path, *sorted(self.path.parent.glob(f"{self.path.stem}.*.sqlite"))]:
            if path not in self._parts and path.is_file() and (part := _open_part(path, is_cached=True)) is not None:
                self._parts[path] = part

    def prefer(self, folder: Path) -> None:
        """Read the copy that `keep` has written in `folder`, if it is of this model, before the cache."""
        path = folder / self.path.name
        if path.is_file() and (part := _open_part(path, is_cached=False)) is not None:
            self._kept.append(part)

    @property
    def has_copy(self) -> bool:
        """Whether `prefer` has found a copy, so that an entry of this table need not be in the cache."""
        return bool(self._kept)

    def want(self, examples: Iterable[Example] | None) -> None:
        """Have `keep` copy the entries of these examples, or with None all entries."""
        self._wants_all |= examples is None
        self._wanted.update(_key(sequence) for example in examples or () for sequence in example.sequences)

    @property
    def is_copied(self) -> bool:
        """Whether the copy that `prefer` has found has all that is wanted."""
        return self.has_copy and all(_entry(key, self._kept) is not None for key in self._wanted)

    def keep(self, folder: Path) -> None:
        """Write a file in `folder` with the wanted entries and those of earlier copies, as `lookup` gives them."""
        parts = self._all_parts()
        insert = "INSERT OR IGNORE INTO logps VALUES (?, ?, ?)"
        try:
            with closing(_new_part(_unlocked(folder / self.path.name))) as copy, copy:
                for part in parts if self._wants_all else self._kept:
                    copy.executemany(insert, _intact_entries(part))
                found = ((key, _entry(key, parts)) for key in sorted(self._wanted))
                copy.executemany(insert, ((key, blob, zlib.crc32(blob)) for key, blob in found if blob is not None))
        except sqlite3.Error as error:
            raise OSError(str(error)) from None
        self._wanted.clear()

    @property
    def can_save(self) -> bool:
        """Whether the cache's folder exists or can be made, and may be written to."""
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        return self._is_writable and os.access(self.path.parent, os.W_OK)

    def has(self, example: Example) -> bool:
        """Return whether the table has an entry for each of the example's sequences."""
        return all(self._find(sequence) is not None for sequence in example.sequences)

    def store(self, batch: Batch, logps: Tensor) -> None:
        """Store the log-probabilities of the batch's labels, of shape (labels,), in the order of its sequences."""
        if not logps.isfinite().all():
            places = "; ".join(example.place for example in batch.examples)
            raise TrainingError(f"the reference model's scores are not finite for: {places}. Try train.precision=fp32.")
        parts = logps.float().cpu().split([sequence.label_count for sequence in batch.sequences])
        blobs = [part.numpy().astype("<f4").tobytes() for part in parts]
        scored = zip(batch.sequences, blobs, strict=True)
        # A sequence that several rows share keeps its first score, however the entries fall into parts.
        entries = [(_key(one), blob, zlib.crc32(blob)) for one, blob in scored if self._find(one) is None]
        self._write("INSERT OR IGNORE INTO logps VALUES (?, ?, ?)", entries)

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Collect what the block stores in few parts, instead of one for each call."""
        self._save_at = time.monotonic() + _SECONDS_BETWEEN_PARTS
        try:
            yield
        finally:
            self._save_at = 0.0
            self._save()

    def filled(self, name: str) -> int:
        """Return how many rows the reference pass `name` covered, or 0 if it has not been completed."""
        self._passes_used.add(name)
        for part in reversed([*self._parts.values(), *self._unsaved]):  # A later part overrides an earlier one.
            if found := part.execute("SELECT rows FROM passes WHERE name = ?", (name,)).fetchone():
                return found[0]
        return 0

    def mark_filled(self, name: str, rows: int) -> None:
        """Record that the reference pass `name` is complete, and covered this many rows."""
        self._write("INSERT OR REPLACE INTO passes VALUES (?, ?)", [(name, rows)])

    def lookup(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Return the log-probabilities of the sequences' labels, of shape (labels,), in fp32 on the CPU."""
        found = [blob for sequence in sequences if (blob := self._find(sequence)) is not None]
        if len(found) < len(sequences):
            for name in self._passes_used:  # This makes the next run check every row.
                self.mark_filled(name, 0)
            raise TrainingError(f"{self.path} lacks a row that this run needs. Start the run again to score it.")
        return torch.from_numpy(np.frombuffer(b"".join(found), "<f4").astype(np.float32))

    def _find(self, sequence: TokenSequence) -> bytes | None:
        return _entry(_key(sequence), self._all_parts())

    def _all_parts(self) -> list[sqlite3.Connection]:
        return [*self._kept, *self._parts.values(), *self._unsaved]

    def _write(self, statement: str, entries: Iterable[tuple[object, ...]]) -> None:
        try:
            with self._unsaved[0] as unsaved:
                unsaved.executemany(statement, entries)
        except sqlite3.Error as error:
            raise TrainingError(f"cannot keep reference scores ({error}). Free some space in TMPDIR.") from None
        if time.monotonic() >= self._save_at:
            if self._save_at:  # It is zero outside `filling`, where every write is saved.
                self._save_at = time.monotonic() + _SECONDS_BETWEEN_PARTS
            self._save()

    def _save(self) -> None:
        """Write the unsaved entries as a new part. If that fails, they stay in this process's temporary file."""
        (unsaved,) = self._unsaved
        if not (self._is_writable and unsaved.total_changes):
            return
        later = self.path.with_suffix(f".{time.time_ns():020}-{uuid.uuid4().hex}.sqlite")
        partial = later.with_suffix(".partial")
        try:
            merged = self._merge_smaller_parts() if len(self._parts) >= _MOST_PARTS else []
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(_unlocked(partial), uri=True)) as file:
                unsaved.backup(file)
            sync(partial)
            is_first = distributed.is_main() and not self._parts and not self.path.exists()
            saved = partial.rename(self.path if is_first else later)
            for path in merged:
                self._parts.pop(path).close()
                path.unlink(missing_ok=True)
        except (OSError, sqlite3.Error) as error:
            warn(f"cannot use {self.path} ({error}), so later runs will score again. Set ESPALIER_CACHE to a folder.")
            self._is_writable = False
            if partial.is_file():
                partial.unlink()
            return
        # This process goes on reading its own copy, whatever becomes of the file.
        self._parts[saved] = unsaved
        self._unsaved[0] = _temporary()

    def _merge_smaller_parts(self) -> list[Path]:
        sizes = {path: part.execute("PRAGMA page_count").fetchone() for path, part in self._parts.items()}
        smaller = sorted(sizes, key=sizes.__getitem__)[: _MOST_PARTS // 2]
        with self._unsaved[0] as unsaved:
            for path in smaller:
                unsaved.executemany("INSERT OR IGNORE INTO logps VALUES (?, ?, ?)", _intact_entries(self._parts[path]))
        return smaller


def _key(sequence: TokenSequence) -> bytes:
    return hashlib.sha256(sequence.content + sequence.trained.tobytes()).digest()


def _entry(key: bytes, parts: Iterable[sqlite3.Connection]) -> bytes | None:
    """Return the scores under `key` from the first part that has them intact."""
    for part in parts:
        try:
            entry = part.execute("SELECT logps, crc FROM logps WHERE key = ?", (key,)).fetchone()
        except sqlite3.Error:  # Another machine may have removed the part.
            continue
        if entry is not None and zlib.crc32(entry[0]) == entry[1]:
            return entry[0]
    return None


def _intact_entries(part: sqlite3.Connection) -> Iterator[tuple[bytes, bytes, int]]:
    return (entry for entry in part.execute("SELECT key, logps, crc FROM logps") if zlib.crc32(entry[1]) == entry[2])


def _unlocked(path: Path) -> str:
    return f"{path.absolute().as_uri()}?nolock=1"


def _temporary() -> sqlite3.Connection:
    return _new_part("")  # SQLite takes an empty name to mean a temporary file.


def _new_part(uri: str) -> sqlite3.Connection:
    db = sqlite3.connect(uri, uri=True, check_same_thread=False)
    db.execute("CREATE TABLE logps (key BLOB PRIMARY KEY, logps BLOB NOT NULL, crc INTEGER NOT NULL)")
    db.execute("CREATE TABLE passes (name TEXT PRIMARY KEY, rows INTEGER NOT NULL)")
    return db


def _open_part(path: Path, is_cached: bool) -> sqlite3.Connection | None:
    try:
        db = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True, check_same_thread=False)
    except sqlite3.OperationalError:  # It belongs to another user, or has just been merged away.
        return None
    try:
        if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("its pages are inconsistent")
        db.execute("SELECT crc, rows FROM logps, passes LIMIT 0")
    except sqlite3.DatabaseError as error:
        db.close()
        warn(f"{path} is damaged ({error}); scoring its rows again.")
        if is_cached:
            with suppress(OSError):
                path.unlink()
        return None
    return db


def _close(*groups: Iterable[sqlite3.Connection]) -> None:
    for db in itertools.chain(*groups):
        db.close()
