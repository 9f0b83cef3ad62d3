"""Reads files however they are compressed or encoded, and writes them atomically.

After an atomic write, a reader sees the old content or the new and never a part, even if the writer is killed.
"""

import io
import json
import os
import pickle
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from framework.core.errors import TrainingError, UserError, first_line
from framework.core.limits import TOO_COMPRESSED, TOO_DEEP, expands_too_much

COMPRESSION_SUFFIXES = (".gz", ".zst", ".xz", ".bz2")
_DECOMPRESSION_BUFFER_BYTES = 2**16
_CHECKSUM_BLOCK_BYTES = 2**22
# The folders that `pinned` watches, each with what it was at first.
_pinned: dict[Path, os.stat_result] = {}


class _DecompressedStream(io.RawIOBase):
    """Reads from a decompressor, and reports its failures as a UserError that names the file."""

    def __init__(self, decompressor: Any, stored: IO[bytes], path: Path) -> None:
        self._decompressor = decompressor
        self._stored = stored
        self._path = path
        self._expanded = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._decompressor.readinto(buffer)
        except Exception as error:  # Each library that xopen may choose has error classes of its own.
            raise UserError(
                f"{self._path}: the compressed data is damaged ({first_line(error)}). Copy or compress the file again."
            ) from None
        self._expanded += count
        if expands_too_much(self._stored.tell(), self._expanded):
            raise UserError(f"{self._path}: {TOO_COMPRESSED} If its content is meant, decompress it first.")
        return count


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Open a file for reading bytes, and decompress it if its content is gzip, zstd, xz or bz2.

    Yields:
        A buffered binary stream. It is `seekable()` only if the file is not compressed.

    Raises:
        UserError: The file cannot be read, or its compressed data is damaged.
    """
    try:
        with (
            path.open("rb") as file,
            # xopen trusts a name's extension over the content, so it is given the file without its name.
            open(file.fileno(), "rb", closefd=False) as unnamed,
            # With threads, it would start a thread or an external program for each file.
            xopen(unnamed, "rb", threads=0) as stream,
        ):
            if stream is unnamed:
                yield stream
            else:
                yield io.BufferedReader(_DecompressedStream(stream, unnamed, path), _DECOMPRESSION_BUFFER_BYTES)
    except OSError as error:
        raise UserError(f"{path}: cannot read the file ({error.strerror}). Check the path.") from None


def archive_kind(path: Path) -> str | None:
    """Describe a file that must be unpacked before it can be read, as in "a zip archive". Return None for any other."""
    with open_bytes(path) as stream:
        start = io.BytesIO(stream.read(tarfile.BLOCKSIZE))
    with suppress(tarfile.HeaderError):
        tarfile.TarInfo.frombuf(start.getvalue(), "utf-8", "replace")
        return "a tar archive"
    with xopen(start, "rb", threads=0) as inner:
        if inner is not start:
            return "compressed twice"
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        # Workbooks are zip archives too, and unpacking one would not help.
        if {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist()):
            return "a zip archive"
    return None


@contextmanager
def open_text(path: Path, legacy: str | None = None, fix: str = "Save the file as UTF-8.") -> Iterator[IO[str]]:
    """Open a text file, compressed or not, in UTF-8, UTF-16 or UTF-32, with any byte-order mark and line ending.

    Args:
        path: The file.
        legacy: The encoding to assume in place of UTF-8, unless the file's first bytes show that it is Unicode.
        fix: The advice that ends the message if the text cannot be decoded, and so may be in another encoding.
    """
    with open_bytes(path) as stream:
        encoding: str = json.detect_encoding(stream.peek(4)[:4])
        if encoding == "utf-8":
            encoding = legacy or encoding
            expected = legacy or "UTF-8 or UTF-16"
        else:  # The first bytes have settled the encoding, so naming another would not help.
            expected = f"valid {encoding.removesuffix('-sig').upper()}"
            fix = "The file is damaged or cut short. Copy or save it again."
        try:
            yield io.TextIOWrapper(stream, encoding)
        except UnicodeDecodeError as error:
            # The error's position counts from the start of a buffer, so the bytes around it are shown instead.
            nearby = error.object[max(0, error.start - 20) : error.end + 20]
            raise UserError(f"{path}: this is not {expected} text ({error.reason}, at {nearby!r}). {fix}") from None


def read_json_file(path: Path) -> Any:
    """Return the value that a JSON file holds, or raise a UserError that names the line of a syntax error."""
    with open_text(path) as file:
        try:
            return json.loads(file.read())
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise UserError(f"{path}: {TOO_DEEP}") from None


def write_json_file(path: Path, content: object) -> None:
    """Write `content` as indented JSON in UTF-8, for people to read too."""
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_torch_file(path: Path) -> Any:
    """Load what `torch.save` wrote onto the CPU. Anything but tensors and plain values is refused."""
    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path} is damaged, or holds more than tensors, and loading that would run code.") from None
    except (EOFError, OSError, RuntimeError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Download it again.") from None


def checksum(path: Path) -> int:
    """Return the CRC-32 of a file's bytes."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(_CHECKSUM_BLOCK_BYTES):
            value = zlib.crc32(block, value)
    return value


def checksums(paths: Iterable[Path]) -> list[int]:
    """Return the `checksum` of each file. They are read at the same time."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(checksum, paths))


def cache_dir() -> Path:
    """Return the folder for caches: `ESPALIER_CACHE`, or else `espalier` in the user's cache folder."""
    if chosen := os.environ.get("ESPALIER_CACHE"):
        return Path(chosen).expanduser()
    platform_default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or platform_default).expanduser() / "espalier"


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to the disk. This does nothing outside POSIX systems."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def pinned(folder: Path) -> Iterator[None]:
    """Let the writes in the block fail once the name `folder` has stopped leading to the folder that it does now."""
    folder = folder.absolute()
    _pinned[folder] = folder.stat()
    try:
        yield
    finally:
        _pinned.pop(folder, None)


def is_in_place(path: Path) -> bool:
    """Return False if `path` lies in a `pinned` folder that has been renamed or removed."""
    return all(
        folder.exists() and os.path.samestat(folder.stat(), first)
        for folder, first in _pinned.items()
        if path.absolute().is_relative_to(folder)
    )


def require_in_place(path: Path) -> None:
    """Raise a TrainingError unless `path` `is_in_place`, since its name may now be another run's."""
    if not is_in_place(path):
        raise TrainingError(
            f"the work folder has been renamed or removed during the run, so {path} is not written. To go on from the "
            "last checkpoint, set train.work_dir to the folder's new name."
        )


@contextmanager
def writing(path: Path, fix: str = "Free some space and run again. Saved files are intact.") -> Iterator[None]:
    """Report a failed write inside the block as a TrainingError that names `path` and ends with `fix`."""
    from safetensors import SafetensorError

    require_in_place(path)
    try:
        yield
    except Exception as error:
        # The library `tokenizers` has no class for a failed write.
        if not isinstance(error, OSError | SafetensorError) and "(os error " not in str(error):
            raise
        raise TrainingError(f"cannot write {path} ({error}). {fix}") from None


@contextmanager
def partial_file(path: Path, text: str | Iterable[str]) -> Iterator[Path]:
    """Yield a hidden file beside `path` that holds the text and is on the disk. It is deleted unless it is renamed."""
    require_in_place(path)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines([text] if isinstance(text, str) else text)
        sync(partial)
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str | Iterable[str]) -> None:
    """Write a text, or its pieces one after another, to `path` atomically as UTF-8."""
    with partial_file(path, text) as partial:
        partial.replace(path)
