"""A command's output, which grows under another name until it is whole, and can be continued."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from framework.core.errors import UserError
from framework.core.files import read_json_file, sync, write_text, writing

_VERSION = 1
_BLOCK_BYTES = 2**22
_FIX = "Free some space, and run the same command to go on."


class PartialOutput:
    """Appends lines to `NAME.partial`, and records beside it how far they are whole and what they were made from.

    The record is written before the first line and removed after the last, so a file that it does not describe is
    somebody else's. Only rank 0 writes.

    Args:
        path: The final name.
        may_overwrite: Whether files that are in the way may be replaced.
        command: The command that writes it. No other goes on from its lines.
    """

    def __init__(self, path: Path, may_overwrite: bool, command: str) -> None:
        self.path = path
        self._mark = f"espalier_{command}"
        self.may_overwrite = may_overwrite
        self.lines = path.with_name(f"{path.name}.partial")
        self._record = path.with_name(f".{path.name}.progress")
        self._lock = path.with_name(f".{path.name}.lock")
        self._size = 0
        self._checksum = 0

    @contextmanager
    def claimed(self) -> Iterator[dict[str, Any] | None]:
        """Keep other processes out, and yield the progress that `append` saved last, if there is any to go on from."""
        with writing(self.path, "Name another file."):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock = filelock.FileLock(self._lock, timeout=0).acquire()
            except filelock.Timeout:
                raise UserError(f"--output: another process is writing '{self.path}'. Name another file.") from None
        with lock:
            try:
                yield self._saved_progress()
            finally:
                self._lock.unlink(missing_ok=True)

    def start_anew(self) -> None:
        """Let the next `append` replace the lines that are there."""
        self._size = 0
        self._checksum = 0

    def append(self, lines: Sequence[str], progress: Mapping[str, object]) -> None:
        """Add lines, and once they are on the disk save the `progress` that they stand for."""
        content = "".join(lines).encode(errors="backslashreplace")
        with writing(self.lines, _FIX):
            if not self._size:
                self._save(None)
                self.lines.unlink(missing_ok=True)
            with self.lines.open("ab") as file:
                file.truncate(self._size)  # A kill may have left a part of a batch.
                file.write(content)
            sync(self.lines)
            self._size += len(content)
            self._checksum = zlib.crc32(content, self._checksum)
            self._save(progress)

    def finish(self) -> None:
        """Give the lines their final name."""
        with writing(self.path, _FIX):
            if self.lines.exists():
                if self.path.exists() and not self.may_overwrite:
                    raise _in_the_way(self.path)
                self.lines.replace(self.path)
                sync(self.path.parent)
            self._record.unlink()

    def _save(self, progress: Mapping[str, object] | None) -> None:
        record = {self._mark: _VERSION, "size": self._size, "checksum": self._checksum, "progress": progress}
        write_text(self._record, json.dumps(record))

    def _saved_progress(self) -> dict[str, Any] | None:
        record = self._read_record()
        progress = record and record["progress"]
        # The last run may have been killed between giving the lines their name and removing the record.
        is_renamed = bool(progress and progress["is_finished"]) and not self.lines.exists()
        holder = self.path if is_renamed else self.lines
        is_intact = bool(progress) and _checksum_of_start(holder, record["size"]) == record["checksum"]
        if not self.may_overwrite:
            if self.path.exists() and not (is_renamed and is_intact):
                raise _in_the_way(self.path)
            for path in (self.lines, self._record):
                if path.exists() and not record:
                    raise _in_the_way(path)
            if progress and self.lines.exists() and not is_intact:
                raise UserError(f"--output: '{self.lines}' has changed since it was written. --overwrite starts anew.")
        if not is_intact:
            return None
        self._size = record["size"]
        self._checksum = record["checksum"]
        return progress

    def _read_record(self) -> dict[str, Any]:
        with suppress(UserError):
            record = read_json_file(self._record)
            if isinstance(record, dict) and record.get(self._mark) == _VERSION:
                return record
        return {}


def json_line(value: object) -> str:
    """Return a line of JSON Lines. An array becomes a list, and any other value that JSON lacks becomes text."""
    return json.dumps(value, ensure_ascii=False, default=_serializable) + "\n"


def _serializable(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _in_the_way(path: Path) -> UserError:
    return UserError(f"--output: '{path}' exists. Name another file, or replace it with --overwrite.")


def _checksum_of_start(path: Path, size: int) -> int | None:
    """Return the CRC-32 of a file's first `size` bytes, or None if it does not have them."""
    if not path.is_file() or path.stat().st_size < size:
        return None
    value = 0
    with path.open("rb") as file:
        for start in range(0, size, _BLOCK_BYTES):
            value = zlib.crc32(file.read(min(_BLOCK_BYTES, size - start)), value)
    return value
