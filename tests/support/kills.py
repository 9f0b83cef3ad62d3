"""Kills and failures at any change to the file system, without a process for each."""

import errno
import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.runs import Killed

_CHANGES = "rename", "replace", "unlink", "rmdir", "mkdir", "link", "truncate", "fsync"


@contextmanager
def broken_at(count, folder, kills=True):
    """Break the block at its change number `count`, from 0. What it yields tells whether that `happened`.

    A kill leaves `folder` as it was at that moment, as SIGKILL would: whatever the block cleans up is undone.
    Otherwise that one change fails as on a full disk.
    """
    folder = Path(folder).absolute()
    frozen = folder.with_name(f"{folder.name}-frozen")
    state = SimpleNamespace(happened=False, changes=0)

    def counted(change):
        def call(*arguments, **options):
            state.changes += 1
            if state.changes == count + 1:
                state.happened = True
                if not kills:
                    raise OSError(errno.ENOSPC, "No space left on device")
                shutil.copytree(folder, frozen, symlinks=True)
                raise Killed
            return change(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in _CHANGES:
            patch.setattr(os, name, counted(getattr(os, name)))
        yield state
    if frozen.exists():
        shutil.rmtree(folder)
        frozen.rename(folder)


def contents(folder):
    """The bytes of each file, by its path in `folder`, apart from hidden ones."""
    paths = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in paths.items() if "/." not in f"/{name}"}


def plant(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)
