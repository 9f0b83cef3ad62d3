"""Keeps token stores between runs. One process of a machine writes an entry, and the others wait for it.

An entry is an Arrow file, and a JSON file beside it that holds its checksum and the writer's summary. The summary's
`image_files` lists the files that the rows name, and the entry is used only while those hold the same.
"""

import functools
import hashlib
import json
import tempfile
import uuid
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import filelock

from framework.core import TrainingError, warn
from framework.core.files import cache_dir, checksum, write_text
from framework.data.images.finder import are_unchanged
from framework.data.tokens.store import TokenStore

StoreWriter = Callable[[IO[bytes]], dict[str, Any]]
"""Fills a store's file, and returns a summary, which is a JSON object to keep beside it."""

_PACKAGE_ROOT = Path(__file__).parents[2]
# These are this package and all that it may import, so no code that decides a row's tokens can be left out.
_HASHED_PACKAGES = "data", "ops", "config", "core"
_HASHED_LIBRARIES = "transformers", "tokenizers", "jinja2", "openpyxl", "pyarrow", "pillow"


@functools.cache
def code_hash(root: Path = _PACKAGE_ROOT) -> str:
    """Hash the code that decides a row's tokens. An entry that other code wrote is never read, nor migrated."""
    digest = hashlib.sha256(repr([version(library) for library in _HASHED_LIBRARIES]).encode())
    for package in _HASHED_PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def open_store(
    key: str | None, source_name: str, write: StoreWriter, image_folder: str = ""
) -> tuple[TokenStore, dict[str, Any]]:
    """Return the cached store under `key` and its summary, calling `write` first if it is missing, stale or damaged.

    Without a key, or if the cache cannot be written, the store is written to a temporary file.
    """
    if key is not None:
        path = cache_dir() / "tokens" / f"{hashlib.sha256((code_hash() + key).encode()).hexdigest()[:32]}.arrow"
        try:
            # A complete entry needs no lock, which a read-only cache cannot give.
            manifest = _current_manifest(path, image_folder)
            if manifest is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(path.with_suffix(".lock")):
                    manifest = _current_manifest(path, image_folder) or _write_entry(path, write)
            return TokenStore(path, source_name, image_folder), manifest["summary"]
        except OSError as error:
            warn(f"cannot use {path} ({error}), so later runs will tokenize again. Set ESPALIER_CACHE to a folder.")
    try:
        with tempfile.NamedTemporaryFile() as temporary:
            summary = write(temporary)
            return TokenStore(temporary.name, source_name, image_folder), summary
    except OSError as error:
        raise TrainingError(
            f"cannot write tokens to {tempfile.gettempdir()} ({error}). Free some space there."
        ) from None


def _current_manifest(path: Path, image_folder: str) -> dict[str, Any] | None:
    manifest = _verified_manifest(path)
    return manifest if manifest and are_unchanged(manifest["summary"].get("image_files", {}), image_folder) else None


def _verified_manifest(path: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads(path.with_suffix(".json").read_bytes())
        return manifest if manifest["checksum"] == checksum(path) and "summary" in manifest else None
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None


def _write_entry(path: Path, write: StoreWriter) -> dict[str, Any]:
    """Write an entry and return its manifest. The manifest is written last, so it marks the entry as complete."""
    if path.with_suffix(".json").exists() and _verified_manifest(path) is None:
        warn(f"{path} is damaged; tokenizing its rows again.")
    for abandoned in path.parent.glob(f"{path.stem}*.partial"):
        abandoned.unlink(missing_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")  # A network file system may not honour the lock.
    try:
        with partial.open("wb") as file:
            summary = write(file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    manifest = {"summary": summary, "checksum": checksum(path)}
    write_text(path.with_suffix(".json"), json.dumps(manifest))
    return manifest
