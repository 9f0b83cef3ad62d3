"""Saves, finds, verifies and prunes the checkpoints of a run. All ranks must make the same calls."""

import itertools
import json
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.core import UserError, warn
from framework.core.files import checksums, write_text, writing
from framework.core.owned import RECORD, remove_folder, staged_folder
from framework.core.runtime.distributed import (
    entered_on_main,
    map_across_ranks,
    rank,
    run_on_all_ranks,
    run_on_main,
    wait_for,
)

FORMAT_VERSION = 1
STATE_FILE = "state.json"
_TENSOR_FILE = re.compile(r"(model|optimizer)(?:-(\d+))?\.safetensors")
# Reading a checkpoint with missing, truncated or altered files raises one of these.
_DAMAGE_ERRORS = AttributeError, OSError, KeyError, TypeError, ValueError


@dataclass(frozen=True)
class Checkpoint:
    """Describes a saved checkpoint whose files have been verified.

    Attributes:
        path: The checkpoint's folder.
        state: The content of its `state.json`: `format_version`, `step`, `is_interim`, the checksums in `files`, its
            own `checksum`, and the entries that were passed to `CheckpointStore.save`.
    """

    path: Path
    state: dict[str, Any]


class CheckpointStore:
    """Manages `work_dir/checkpoints/`, which has a folder such as `step-00000100` for each checkpoint."""

    def __init__(self, work_dir: Path) -> None:
        self.work_dir = work_dir
        self.folder = work_dir / "checkpoints"

    def paths(self) -> list[Path]:
        """Return the folders of all checkpoints, oldest first, without verifying them."""
        found = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        # Pruning leaves a folder in which the user has files of their own.
        signs = RECORD, STATE_FILE, "model.safetensors"
        return sorted((path for path in found if any((path / name).exists() for name in signs)), key=_step_of)

    def save(
        self,
        step: int,
        state: Mapping[str, Any],
        write_tensors: Callable[[Path], None] | None,
        keep: int | None,
        is_interim: bool = False,
    ) -> Path:
        """Save a checkpoint atomically, and only then remove old ones.

        Args:
            step: The number of optimizer steps done.
            state: Entries for `state.json`, which must be serialisable as JSON.
            write_tensors: Writes the tensor files into the folder that it is given. It is called on every rank. None
                keeps the tensors that have been saved for this step, and replaces only `state.json`.
            keep: How many checkpoints to keep, or None to keep all but the interim ones that are no longer needed.
            is_interim: Whether it only guards against a loss of work. Pruning removes such checkpoints first.

        Returns:
            The new checkpoint's folder.
        """
        target = self.folder / f"step-{step:08d}"
        content = {"format_version": FORMAT_VERSION, "step": step, "is_interim": is_interim, **state}
        with writing(target):
            if write_tensors is None:
                run_on_main(lambda: _write_state(target, content, read_state(target)["files"]))
            else:
                self._write(target, content, write_tensors)
            run_on_main(lambda: self._prune(step, keep, is_interim))
        return target

    def _write(self, target: Path, content: Mapping[str, Any], write_tensors: Callable[[Path], None]) -> None:
        with entered_on_main(staged_folder(target, self.work_dir, by_content=False)) as staging:
            run_on_all_ranks(lambda: _require_visible([staging]))
            write_tensors(staging)
            files = _checksums_of_writers(staging)
            run_on_main(lambda: _require_visible([staging / name for name in files]))
            run_on_main(lambda: _write_state(staging, content, files))

    def _prune(self, step: int, keep: int | None, is_interim: bool) -> None:
        # A checkpoint of a later step must be damaged, or the run would have resumed from it. It does not count
        # towards `keep`, so that it cannot displace the one just saved.
        earlier = [path for path in self.paths() if _step_of(path) < step]
        if keep is None:
            interim = list(itertools.takewhile(_is_interim, reversed(earlier)))
            removed = interim[1:] if is_interim else interim
        else:
            removed = sorted(earlier, key=_is_interim, reverse=True)[: max(0, len(earlier) + 1 - keep)]
        for path in removed:
            remove_folder(path, self.work_dir)

    def latest(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, or None if none was saved. Damaged ones are skipped with a warning.

        Raises:
            UserError: If all checkpoints are damaged, or one was written in a newer format.
        """
        paths = run_on_main(self.paths)
        for path in reversed(paths):
            try:
                return _read_and_verify(path)
            except _DAMAGE_ERRORS as error:
                warn(f"{path} is damaged ({error}) and is passed over.")
        if paths:
            raise UserError(
                f"every checkpoint in {self.folder} is damaged. Restore one, or start anew with --overwrite or another "
                "train.work_dir."
            )
        return None


def open_checkpoint(path: Path) -> Checkpoint:
    """Verify the checkpoint in the folder `path` against its checksums, and return it.

    Raises:
        UserError: If it is missing or damaged, or was written in a newer format.
    """
    try:
        return _read_and_verify(path)
    except _DAMAGE_ERRORS as error:
        raise UserError(f"{path} is not a whole checkpoint ({error}). Name a folder in a run's checkpoints/.") from None


def _step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def read_state(path: Path) -> dict[str, Any]:
    """Return the `state.json` of the checkpoint in the folder `path`, without looking at its other files.

    Raises:
        OSError: If it cannot be read.
        ValueError: If it has changed since it was written.
        UserError: If it was written in a newer format.
    """
    state: dict[str, Any] = json.loads((path / STATE_FILE).read_bytes())
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {state['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade Espalier."
        )
    if state.keys() & {"checksum", "is_interim"}:
        is_intact = state.get("checksum") == _checksum_of(state)
    else:  # It is from before states had a checksum, so only its folder's name can confirm anything.
        is_intact = not re.fullmatch(r"step-\d{8}", path.name) or state["step"] == _step_of(path)
    if not is_intact:
        raise ValueError(f"{STATE_FILE} has changed since it was written")
    return state


def _write_state(folder: Path, content: Mapping[str, Any], files: Mapping[str, int]) -> None:
    state = json.loads(json.dumps({**content, "files": files}))  # The checksum is of what a reader will see.
    write_text(folder / STATE_FILE, json.dumps(state | {"checksum": _checksum_of(state)}, indent=2))


def _checksum_of(state: Mapping[str, Any]) -> int:
    entries = {key: value for key, value in state.items() if key != "checksum"}
    return zlib.crc32(json.dumps(entries, sort_keys=True).encode())


def _is_interim(path: Path) -> bool:
    state = _state_or_damage(path)
    return isinstance(state, dict) and state.get("is_interim", False)


def _state_or_damage(path: Path) -> dict[str, Any] | Exception:
    try:
        return read_state(path)
    except _DAMAGE_ERRORS as error:
        return error


def _read_and_verify(path: Path) -> Checkpoint:
    state = run_on_main(lambda: _state_or_damage(path))
    if isinstance(state, Exception):
        raise state
    names = list(state["files"])
    _require_complete(names, run_on_main(lambda: [file.name for file in path.glob("*.safetensors")]))
    found = map_across_ranks(lambda own_names: checksums(path / name for name in own_names), names)
    for name, actual in zip(names, found, strict=True):
        if actual != state["files"][name]:
            raise ValueError(f"{name} has changed since it was written")
    return Checkpoint(path, state)


def _require_complete(listed: list[str], present: list[str]) -> None:
    """Raise a ValueError for a tensor file that is no part of the checkpoint, or for a gap in their numbers."""
    if strays := sorted(set(filter(_TENSOR_FILE.fullmatch, present)) - set(listed)):
        raise ValueError(f"{strays[0]} is not one of its files")
    for name in listed:
        if (numbered := _TENSOR_FILE.fullmatch(name)) and numbered[2]:
            previous = f"{numbered[1]}-{int(numbered[2]) - 1}".removesuffix("-0") + ".safetensors"
            if previous not in listed:
                raise ValueError(f"{previous} was never written")


def _require_visible(paths: list[Path]) -> None:
    for path in paths:
        if not wait_for(path):
            raise OSError(f"rank {rank()} cannot see {path.name}, which another rank has made")


def _checksums_of_writers(folder: Path) -> dict[str, int]:
    """Return the checksum of every file that any rank sees. A machine may not see those of the others yet."""
    listings = run_on_all_ranks(lambda: {path.name for path in folder.iterdir()})
    own = []
    for index, name in enumerate(sorted(set().union(*listings))):
        seen_by = [number for number, listing in enumerate(listings) if name in listing]
        if seen_by[index % len(seen_by)] == rank():
            own.append(name)
    parts = run_on_all_ranks(lambda: dict(zip(own, checksums(folder / name for name in own), strict=True)))
    return dict(sorted(entry for part in parts for entry in part.items()))


def work_dir_named(path: Path) -> Path:
    """Return the work folder if `path` is its folder of checkpoints, which users may name for it, and else `path`."""
    return path.parent if path.name == "checkpoints" else path
