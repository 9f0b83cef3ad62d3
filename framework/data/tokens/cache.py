"""Keeps tokenized sources between runs. One process of a machine makes an entry, and the others wait for it."""

import functools
import hashlib
import json
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import filelock

from framework.core.console import warn
from framework.core.errors import TrainingError
from framework.core.files import cache_dir, checksum, write_text
from framework.data.tokens.store import TokenStore

Write = Callable[[IO[bytes]], Any]
"""Fills a store's file, and returns JSON values to keep beside it."""


@functools.cache
def _makers() -> str:
    """The code that decides a row's tokens. An entry that other code made is never read, so it needs no migration."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return repr((hashlib.sha256(sources).hexdigest(), version("transformers"), version("tokenizers")))


def stored(key: str | None, source: str, write: Write) -> tuple[TokenStore, Any]:
    """The store under `key`, made if it is missing. Without a key it is made in a temporary file."""
    if key is not None:
        path = cache_dir() / "tokens" / f"{hashlib.sha256((_makers() + key).encode()).hexdigest()[:32]}.arrow"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):
                notes = _whole(path) or _make(path, write)
                with path.open("rb") as file:
                    return TokenStore(file, source), notes["notes"]
        except OSError as error:
            warn(f"cannot use {path} ({error}), so later runs will tokenize again. Set ESPALIER_CACHE to a folder.")
    try:
        with tempfile.TemporaryFile() as temporary:
            notes = write(temporary)
            return TokenStore(temporary, source), notes
    except OSError as error:
        raise TrainingError(
            f"cannot write tokens to {tempfile.gettempdir()} ({error}). Free some space there."
        ) from None


def _whole(path: Path) -> dict[str, Any] | None:
    if not path.with_suffix(".json").exists():
        return None
    try:
        notes = json.loads(path.with_suffix(".json").read_bytes())
        if notes["checksum"] == checksum(path) and "notes" in notes:
            return notes
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        pass
    warn(f"{path} is damaged; tokenizing its rows again.")
    return None


def _make(path: Path, write: Write) -> dict[str, Any]:
    """The notes are written last, and mark the entry as whole."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            notes = {"notes": write(file)}
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    notes["checksum"] = checksum(path)
    write_text(path.with_suffix(".json"), json.dumps(notes))
    return notes
