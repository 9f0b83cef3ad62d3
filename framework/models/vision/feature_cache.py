"""Keeps the features that frozen towers have given for images: the latest in memory, and all that fit on disk."""

import os
import shutil
import time
import uuid
import zlib
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError

from framework.core import warn
from framework.core.files import cache_dir
from framework.models.vision.features import Features

MOST_BYTES_IN_MEMORY = 2**28
# The cache grows by no more than this share of the disk's free space, which checkpoints need more.
_SHARE_OF_FREE_SPACE = 0.1
# Other processes write too, so the folder is measured again whenever this one has added this share of the limit.
_SHARE_BETWEEN_MEASURES = 1 / 128
_CHECKSUM_BYTES = 4


class FeatureCache:
    """Maps an image's digest to its features, which are on the host.

    A file holds a CRC-32 and then the tables as safetensors. When the folder is full, the files that have been unused
    for longest go. Those that this run has used stay, since an epoch would otherwise remove each before its next use.

    Args:
        identity: A hash of all that decides the features besides the image.
        most_bytes: The limit on the files of all models together. With 0, the disk is not used.
    """

    def __init__(self, identity: str, most_bytes: int) -> None:
        self._root = cache_dir() / "images"
        self._folder = self._root / identity[:32]
        self._most_bytes = most_bytes
        self._recent: OrderedDict[str, Features] = OrderedDict()
        self._recent_bytes = 0
        self._started = time.time()
        self._allowance = 0
        self._is_measured = False
        self._is_full = not most_bytes

    def has(self, digest: str) -> bool:
        """Return whether `get` will probably find it. Any thread may ask."""
        return digest in self._recent or (self._most_bytes > 0 and os.path.exists(self._path(digest)))

    def get(self, digest: str) -> Features | None:
        """Return the image's features, or None if they are missing or damaged."""
        if digest in self._recent:
            self._recent.move_to_end(digest)
            return self._recent[digest]
        features = self._read(self._path(digest)) if self._most_bytes else None
        if features is not None:
            self._remember(digest, features)
        return features

    def put(self, digest: str, features: Features) -> None:
        """Keep the features of an image that `get` has not found."""
        self._remember(digest, features)
        if self._is_full:
            return
        content = safetensors.torch.save(features)
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._make_room(len(content) + _CHECKSUM_BYTES):
                partial.write_bytes(_checksum(content) + content)
                partial.replace(self._path(digest))
        except OSError as error:
            self._is_full = True
            with suppress(OSError):
                partial.unlink()
            warn(f"cannot write to {self._root} ({error}), so images will be encoded again. Set ESPALIER_CACHE.")

    def _path(self, digest: str) -> Path:
        return self._folder / f"{digest}.features"

    def _remember(self, digest: str, features: Features) -> None:
        self._recent[digest] = features
        self._recent_bytes += _size(features)
        while self._recent_bytes > MOST_BYTES_IN_MEMORY and len(self._recent) > 1:
            self._recent_bytes -= _size(self._recent.popitem(last=False)[1])

    def _read(self, path: Path) -> Features | None:
        with suppress(OSError, SafetensorError):
            stored = path.read_bytes()
            content = stored[_CHECKSUM_BYTES:]
            if stored[:_CHECKSUM_BYTES] == _checksum(content):
                with suppress(OSError):
                    path.touch()
                return safetensors.torch.load(content)
        return None

    def _make_room(self, size: int) -> bool:
        """Return whether a file of this size may be written, after removing old ones if need be."""
        if size > self._allowance:
            files = sorted(self._files())
            used = sum(file_size for _, file_size, _ in files)
            if not self._is_measured:
                growth = int(_SHARE_OF_FREE_SPACE * shutil.disk_usage(self._root).free)
                self._most_bytes = min(self._most_bytes, used + growth)
                self._is_measured = True
            wanted = max(size, int(self._most_bytes * _SHARE_BETWEEN_MEASURES))
            for last_use, file_size, path in files:
                if used + wanted <= self._most_bytes or last_use >= self._started:
                    break
                path.unlink(missing_ok=True)
                used -= file_size
            self._allowance = min(wanted, self._most_bytes - used)
        self._is_full = size > self._allowance
        self._allowance -= size
        return not self._is_full

    def _files(self) -> list[tuple[float, int, Path]]:
        """Return when each file of the cache was last used, its size and its path."""
        files = []
        for path in self._root.glob("*/*"):
            with suppress(FileNotFoundError):
                if path.suffix in (".features", ".partial"):
                    status = path.stat()
                    files.append((status.st_mtime, status.st_size, path))
        return files


def _size(features: Features) -> int:
    return sum(table.nbytes for table in features.values())


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
