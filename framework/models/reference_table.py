"""Caches the reference model's log-probability of every label on disk, where later runs find it."""

import hashlib
import sqlite3
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from framework.core.console import warn
from framework.core.errors import TrainingError
from framework.core.files import cache_dir
from framework.data import Batch, Example, TokenSequence

# This is part of the file name. Raise it when the same weights and tokens would score differently.
FORMAT_VERSION = 1


class ReferenceTable:
    """An SQLite file for one model and precision, with an entry for each sequence, keyed by its tokens and labels.

    An entry that fails its checksum counts as missing, and a damaged file is replaced.

    Args:
        weights: The hash that identifies the model, from its `Fingerprint`.
        precision: The precision in which the model is run, such as "bf16".
    """

    def __init__(self, weights: str, precision: str) -> None:
        self.path = cache_dir() / "reference" / f"v{FORMAT_VERSION}-{weights[:32]}-{precision}.sqlite"
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._db = _open_or_replace(self.path)
        except (OSError, sqlite3.Error) as error:
            warn(f"cannot use {self.path} ({error}), so later runs will score again. Set ESPALIER_CACHE to a folder.")
            self._db = _open("")  # SQLite takes an empty name to mean a temporary file.
        weakref.finalize(self, self._db.close)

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
        entries = [
            (_key(sequence), blob, zlib.crc32(blob)) for sequence, blob in zip(batch.sequences, blobs, strict=True)
        ]
        self._write("INSERT OR REPLACE INTO logps VALUES (?, ?, ?)", entries)

    def filled(self, name: str) -> int:
        """Return how many rows the reference pass `name` covered, or 0 if it has not been completed."""
        return sum(rows for (rows,) in self._db.execute("SELECT rows FROM passes WHERE name = ?", (name,)))

    def mark_filled(self, name: str, rows: int) -> None:
        """Record that the reference pass `name` is complete, and covered this many rows."""
        self._write("INSERT OR REPLACE INTO passes VALUES (?, ?)", [(name, rows)])

    def _write(self, statement: str, entries: Sequence[tuple[object, ...]]) -> None:
        try:
            with self._db:
                self._db.executemany(statement, entries)
        except sqlite3.Error as error:
            raise TrainingError(
                f"cannot write {self.path} ({error}). Free some space or move ESPALIER_CACHE."
            ) from None

    def lookup(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Return the log-probabilities of the sequences' labels, of shape (labels,), in fp32 on the CPU."""
        found = [blob for sequence in sequences if (blob := self._find(sequence)) is not None]
        if len(found) < len(sequences):
            self._write("DELETE FROM passes", [()])  # This makes the next run check every row.
            raise TrainingError(f"{self.path} lacks a row that this run needs. Start the run again to score it.")
        return torch.from_numpy(np.frombuffer(b"".join(found), "<f4").astype(np.float32))

    def _find(self, sequence: TokenSequence) -> bytes | None:
        entry = self._db.execute("SELECT logps, crc FROM logps WHERE key = ?", (_key(sequence),)).fetchone()
        if entry is None:
            return None
        blob, checksum = entry
        return blob if zlib.crc32(blob) == checksum else None


def _key(sequence: TokenSequence) -> bytes:
    return hashlib.sha256(sequence.input_ids.astype("<i4").tobytes() + sequence.trained.tobytes()).digest()


def _open(path: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=600, check_same_thread=False)
    try:
        if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("its pages are inconsistent")
        db.execute("CREATE TABLE IF NOT EXISTS logps (key BLOB PRIMARY KEY, logps BLOB NOT NULL, crc INTEGER NOT NULL)")
        db.execute("CREATE TABLE IF NOT EXISTS passes (name TEXT PRIMARY KEY, rows INTEGER NOT NULL)")
    except sqlite3.Error:
        db.close()
        raise
    return db


def _open_or_replace(path: Path) -> sqlite3.Connection:
    try:
        return _open(path)
    except sqlite3.OperationalError:  # The file is locked or read-only, or the disk is full. It is not damaged.
        raise
    except sqlite3.DatabaseError as error:
        warn(f"{path} is damaged ({error}); scoring its rows again.")
        path.unlink(missing_ok=True)
        return _open(path)
