"""Records the files that Espalier writes, so that no other file is ever replaced or removed.

A folder's record is a hidden file in it, and so moves with it. A file that the record lacks is the user's, and so is
one whose content has changed since. `Record.remove` is the one function that deletes a file from such a folder.
"""

import itertools
import json
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import quote, unquote

import filelock

from framework.core.console import say
from framework.core.files import checksum, partial_file, require_in_place, sync, write_text
from framework.core.model_files import is_document, is_weights, opens_folder

RECORD = ".espalier-files.json"
_STAGE = re.compile(r"\.partial-[0-9a-f]{32}")
# A staged folder has this and its target as its name, from when it is whole until its files are in place.
_WHOLE = ".espalier-whole-"


@dataclass
class Record:
    """The files that Espalier has written in a folder.

    Attributes:
        folder: The folder.
        files: For each file's path within it, the stamps of the contents that were written, the latest last. A file
            without stamps, such as a log, is Espalier's whatever it holds.
        about: What the files were made from, as JSON values.
    """

    folder: Path
    files: dict[str, list[str]] = field(default_factory=dict)
    about: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Return the folder's record. It is empty if there is none, or if it is damaged."""
        try:
            content = json.loads((folder / RECORD).read_bytes())
            files = {name: list(stamps) for name, stamps in content["files"].items() if _is_inside(name)}
            return cls(folder, files, dict(content["about"]))
        except (AttributeError, KeyError, OSError, TypeError, ValueError):
            return cls(folder)

    def save(self) -> None:
        write_text(self.folder / RECORD, json.dumps({"about": self.about, "files": self.files}, indent=1) + "\n")

    def owns(self, name: str) -> bool:
        """Return whether the file is there as Espalier wrote it."""
        path = self.folder / name
        if name not in self.files or path.is_symlink() or not path.is_file():
            return False
        return not self.files[name] or stamp(path) in self.files[name]

    def owned(self) -> list[str]:
        """Return the files that are there as Espalier wrote them."""
        return [name for name in self.files if self.owns(name)]

    def size_of(self, name: str) -> int:
        """Return the bytes of a recorded file as it was last written, or 0 if its content is not recorded."""
        size = "".join(self.files[name][-1:]).partition("-")[0]
        return int(size) if size.isdecimal() else 0

    def lacks(self) -> list[str]:
        """Return the recorded files that are gone, apart from documents."""
        return [name for name in self.files if not is_document(name) and not (self.folder / name).exists()]

    def write(self, name: str, text: str | Iterable[str]) -> None:
        """Write and record a file atomically. If the user's file has its name, see `_takes_place`."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial_file(path, text) as new:
            new_stamp = stamp(new)
            is_ours = self.owns(name)
            if not is_ours and not _takes_place(path, new, self.files.get(name, [])[-1:] == [new_stamp]):
                return
            # Both contents are recorded, so that a kill before the rename disowns nothing.
            self.files[name] = list(dict.fromkeys([stamp(path), new_stamp])) if is_ours else [new_stamp]
            self.save()
            new.replace(path)

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of the files that are Espalier's, and the subfolders that this empties. Call `save` next."""
        require_in_place(self.folder)
        for name in sorted(names, key=opens_folder, reverse=True):
            if self.owns(name):
                (self.folder / name).unlink()
                remove_empty_parents(self.folder, name)
            self.files.pop(name, None)


def stamp(path: Path) -> str:
    """Return what a record knows a file's content by: its size and its checksum."""
    return f"{path.stat().st_size}-{checksum(path):08x}"


def files_in(folder: Path) -> list[str]:
    """Return the path within `folder` of each file and link at any depth, apart from its record."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if _is_leaf(path))
    return sorted(name for name in names if name != RECORD)


def remove_empty_parents(folder: Path, name: str) -> None:
    """Remove the subfolders that led to the file `name`, as far as they are empty."""
    with suppress(OSError):
        for parent in PurePosixPath(name).parents[:-1]:
            (folder / parent).rmdir()


def numbered_names(path: Path) -> Iterator[Path]:
    """Yield `path`, and then that name with `-2`, `-3` and so on."""
    yield path
    yield from (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))


def unused_name(path: Path) -> Path:
    """Return the first of the `numbered_names` that nothing has."""
    return next(one for one in numbered_names(path) if not (one.exists() or one.is_symlink()))


def keep_aside(path: Path) -> None:
    """Give the user's file a name that nothing loads, since Espalier needs its present one."""
    kept = unused_name(path.with_name(f"{path.name}.kept"))
    path.rename(kept)
    say(f"{path} is not as Espalier wrote it, and does not belong with the new files. It is now {kept.name}.")


def remove_folder(folder: Path, scratch: Path) -> None:
    """Delete the recorded files of `folder`, and then the folder itself unless the user has files in it.

    A folder without such files is moved into `scratch` first, so that a kill leaves no half of it under its name.
    """
    record = Record.read(folder)
    if not record.files:
        return
    require_in_place(folder)
    if not folder.is_symlink() and all(map(record.owns, files_in(folder))):
        with _stage_name(scratch) as removed:
            folder.rename(removed)
        return
    record.remove(record.files)
    (folder / RECORD).unlink()


@contextmanager
def staged_folder(
    target: Path,
    scratch: Path,
    about: Mapping[str, Any] | None = None,
    by_content: bool = True,
    is_lasting: bool = True,
) -> Iterator[Path]:
    """Yield an empty folder, whose files replace the recorded ones of `target` once they are completely on disk.

    The user's files in `target` stay. The new ones get the permissions that the umask gives.

    Args:
        target: The folder to fill, which is `scratch`'s or lies deeper in it.
        scratch: Where the files are put together. What a killed process has left there is cleared up first.
        about: What the files are made from, for their record.
        by_content: Whether a file that is changed later becomes the user's. Otherwise it only counts as damaged.
        is_lasting: Whether the files must survive a power cut. Otherwise nothing waits for them to reach the disk.
    """
    require_in_place(scratch)
    scratch.mkdir(parents=True, exist_ok=True)
    clear_up(scratch)
    with _stage_name(scratch) as stage:
        stage.mkdir()
        yield stage
        require_in_place(scratch)
        _seal(stage, about, by_content)
        for path in [*stage.rglob("*"), stage] if is_lasting else ():
            sync(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists() or target.is_symlink():
            whole = _whole_name(target, scratch)
            with _locked(whole):
                _move_in(stage.rename(whole), target)
        else:
            stage.rename(target)
        sync(target.parent)


def _seal(stage: Path, about: Mapping[str, Any] | None, by_content: bool) -> None:
    """Record all files of a staged folder, and give them the umask's permissions."""
    names = files_in(stage)
    mode = stage.stat().st_mode & 0o666  # safetensors makes its files private, whatever the umask.
    for name in names:
        with suppress(OSError):  # Some file systems have no permissions.
            if not (stage / name).is_symlink():
                (stage / name).chmod(mode)
    Record(stage, {name: [stamp(stage / name)] if by_content else [] for name in names}, dict(about or {})).save()


def clear_up(scratch: Path) -> None:
    """Finish the replacements that killed processes had begun in `scratch`, and delete what they had half written."""
    with suppress(OSError):  # Release 0.1.0 staged under this name. With files in it, it might be the user's.
        (scratch / ".partial").rmdir()
    for name in {path.name.removesuffix(".lock") for path in scratch.glob(".*")}:
        target = unquote(name.removeprefix(_WHOLE))
        is_whole = name.startswith(_WHOLE) and _is_inside(target)
        if is_whole or _STAGE.fullmatch(name):
            with suppress(filelock.Timeout, PermissionError), _locked(scratch / name):
                if not is_whole:
                    shutil.rmtree(scratch / name, ignore_errors=True)
                elif (scratch / name).exists():
                    _move_in(scratch / name, scratch / target)


def is_being_replaced(target: Path, scratch: Path) -> bool:
    """Return whether new files for `target` are whole and not all in place yet. `clear_up` would finish that."""
    return _whole_name(target, scratch).exists()


def _whole_name(target: Path, scratch: Path) -> Path:
    return scratch / (_WHOLE + quote(target.relative_to(scratch).as_posix(), safe=""))


@contextmanager
def _stage_name(scratch: Path) -> Iterator[Path]:
    """Yield a free name in `scratch`. What has it is deleted after the block, or after a kill by `clear_up`."""
    # Another machine may remember a name that was used before, and would then write into the folder that had it.
    stage = scratch / f".partial-{uuid.uuid4().hex}"
    with _locked(stage):
        try:
            yield stage
        finally:
            shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Show other processes that `folder` is in use. Raise `filelock.Timeout` if one of them has it."""
    path = folder.with_name(f"{folder.name}.lock")
    with filelock.FileLock(path, timeout=0):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def _move_in(whole: Path, target: Path) -> None:
    """Replace the recorded files of `target` with those of `whole`. After a kill, this can be called again.

    All old files go before the first new one comes, and the file by which a loader opens the folder goes first and
    comes last, so that a mixture is never loaded.
    """
    target.mkdir(parents=True, exist_ok=True)
    if (whole / RECORD).exists():
        _make_room(Record.read(whole), Record.read(target))
        shutil.move(whole / RECORD, target / RECORD)
    for name in sorted(files_in(whole), key=opens_folder):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if _takes_place(target / name, whole / name, is_unchanged=False):
            shutil.move(whole / name, target / name)
    sync(target)
    shutil.rmtree(whole)


def _make_room(new: Record, old: Record) -> None:
    """Remove the `old` files, and settle which of the user's can stay beside the `new` ones under their names."""
    recorded = dict(old.files)
    old.remove(recorded)
    model_folders = {PurePosixPath(name).parent for name in new.files}
    for name in files_in(old.folder):
        if name not in new.files:
            would_load = is_weights(name) and PurePosixPath(name).parent in model_folders
            if would_load or (name in recorded and not is_document(name)):
                keep_aside(old.folder / name)
        elif (new.folder / name).exists():
            is_unchanged = bool(new.files[name]) and recorded.get(name) == new.files[name] and not is_weights(name)
            if not _takes_place(old.folder / name, new.folder / name, is_unchanged):
                (new.folder / name).unlink()


def _takes_place(path: Path, new: Path, is_unchanged: bool) -> bool:
    """Return whether the file `new` is to be moved to `path`, where any file is the user's.

    Theirs stays if it is a document, or if ours `is_unchanged` from the one that they edited. Otherwise it is renamed.
    """
    if not (path.exists() or path.is_symlink()):
        return True
    if path.is_file() and (is_unchanged or is_document(path.name) or stamp(path) == stamp(new)):
        return False
    keep_aside(path)
    return True


def _is_leaf(path: Path) -> bool:
    return path.is_symlink() or not path.is_dir()


def _is_inside(name: str) -> bool:
    """Return whether a path stays within its folder. A record may have come with a downloaded model."""
    return bool(Path(name).parts) and not Path(name).anchor and ".." not in Path(name).parts
