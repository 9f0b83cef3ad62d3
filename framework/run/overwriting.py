"""Sets the run of a work folder aside, and deletes it or puts it back, so that no kill in between loses it."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from framework.config import MODEL_ROLES, RunConfig
from framework.core import ConfigError, UserError
from framework.core.files import read_json_file, writing
from framework.core.log import SERVED_PATCHES, SERVED_WEIGHTS
from framework.core.model_files import opens_folder
from framework.core.owned import RECORD, Record, keep_aside, remove_empty_parents, remove_folder
from framework.run.exports import RunExports
from framework.run.identity import nested_values
from framework.run.layout import EVENT_FILES, LOG, REFERENCE
from framework.run.upgrade_records import missing_records

# The folder that holds an overwritten run's files: while they move, once all are there, and once they are to go.
_MOVING = ".overwritten-in-part"
_SET_ASIDE = ".overwritten"
_GIVEN_UP = ".overwritten-for-good"


def files_of_run(work_dir: Path, cfg: RunConfig) -> list[Path]:
    """Return the files that a run has written in `work_dir`. Refuse a new run's `cfg` that reads any of them."""
    records = [*_records(work_dir), *missing_records(work_dir)]
    files = [record.folder / name for record in records for name in record.owned()]
    resolved = {path.resolve() for path in files}
    top = work_dir.resolve()
    removed = resolved | {parent for path in resolved for parent in path.parents if not top.is_relative_to(parent)}
    folders = {record.folder.resolve() for record in records if record.files} - {top}
    for key in (*MODEL_ROLES, "dataset", "preprocessor", "train.rewards", "train.resume_from"):
        for name in (value for value in nested_values(cfg.safe_get(key)) if isinstance(value, str)):
            if any(path in removed or not folders.isdisjoint(path.parents) for path in paths_read(name)):
                raise ConfigError(
                    f"{key}: it reads '{name}', which lies among the files that overwriting would remove. Move that, "
                    "or use another folder."
                )
    return files


def paths_read(name: str) -> Iterator[Path]:
    """Yield the files and folders that a config's value may name, and the base model of any that is an adapter."""
    name = os.path.expanduser(name)
    for found in {*glob.glob(name), *glob.glob(glob.escape(name))}:
        yield Path(found).resolve()
        with suppress(KeyError, TypeError, UserError):
            yield Path(read_json_file(Path(found, "adapter_config.json"))["base_model_name_or_path"]).resolve()


def is_under_way(work_dir: Path) -> bool:
    """Return whether a run is set aside, wholly or in part."""
    return any((work_dir / name).exists() for name in (_MOVING, _SET_ASIDE))


def set_run_aside(work_dir: Path, cfg: RunConfig) -> None:
    """Move the run's files, and no others, out of the way of the new run `cfg`."""
    files = sorted(files_of_run(work_dir, cfg), key=lambda path: opens_folder(path.name), reverse=True)
    files += [record.folder / RECORD for record in _records(work_dir) if (record.folder / RECORD).exists()]
    with writing(work_dir):
        (work_dir / _MOVING).mkdir()
        for path in files:
            name = path.relative_to(work_dir).as_posix()
            shutil.move(path, work_dir / _MOVING / quote(name, safe=""))
            remove_empty_parents(work_dir, name)
        (work_dir / _MOVING).rename(work_dir / _SET_ASIDE)


def put_run_back(work_dir: Path) -> None:
    """Undo `set_run_aside`, however far that or an earlier call of this has got."""
    moving = work_dir / _MOVING
    shutil.rmtree(work_dir / _GIVEN_UP, ignore_errors=True)
    if (work_dir / _SET_ASIDE).exists():
        *folders, own = _records(work_dir)  # These are of the new run, which has taken no step.
        for record in folders:
            remove_folder(record.folder, work_dir)
        own.remove(own.files)
        (work_dir / RECORD).unlink(missing_ok=True)
        (work_dir / _SET_ASIDE).rename(moving)
    if moving.exists():
        for path in sorted(moving.iterdir(), key=lambda path: path.name != LOG):
            place = work_dir / unquote(path.name)
            place.parent.mkdir(parents=True, exist_ok=True)
            if place.exists() or place.is_symlink():
                keep_aside(place)
            shutil.move(path, place)
        moving.rmdir()


def remove_run_set_aside(work_dir: Path) -> None:
    """Delete the files that `set_run_aside` has moved, if any."""
    if (work_dir / _SET_ASIDE).exists():
        with writing(work_dir):
            shutil.rmtree((work_dir / _SET_ASIDE).rename(work_dir / _GIVEN_UP))


def _records(work_dir: Path) -> list[Record]:
    """Return the records of the run's checkpoints and exports, and last that of the work folder itself."""
    folders = [*sorted(work_dir.glob("checkpoints/step-*")), *RunExports(work_dir).folders()]
    folders += [work_dir / REFERENCE, work_dir / SERVED_WEIGHTS, work_dir / SERVED_PATCHES]
    folders = [path for path in folders if path.parent == work_dir or path.name.removeprefix("step-").isdecimal()]
    own = Record.read(work_dir)
    own.files |= {path.relative_to(work_dir).as_posix(): [] for path in work_dir.glob(EVENT_FILES)}
    return [*map(Record.read, folders), own]
