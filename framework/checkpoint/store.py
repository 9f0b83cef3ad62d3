"""The `checkpoints/` folder of a run. All ranks make the same calls."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.core.console import warn
from framework.core.errors import UserError
from framework.core.files import checksum, remove_folder, staged_folder, writing
from framework.core.runtime.distributed import entered_on_main, map_across_ranks, run_on_main

FORMAT_VERSION = 1
STATE_FILE = "state.json"
_DAMAGE = OSError, KeyError, TypeError, ValueError


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]


class CheckpointStore:
    def __init__(self, work_dir: Path) -> None:
        self.work_dir = work_dir
        self.folder = work_dir / "checkpoints"

    def paths(self) -> list[Path]:
        """Oldest first."""
        found = [path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(found, key=_step)

    def save(
        self, step: int, state: Mapping[str, Any], write_tensors: Callable[[Path], None], keep: int | None
    ) -> Path:
        """Commit a checkpoint, and only then remove all but the last `keep`."""
        target = self.folder / f"step-{step:08d}"
        with writing(target), entered_on_main(staged_folder(target, self.work_dir)) as stage:
            write_tensors(stage)
            names = run_on_main(lambda: sorted(path.name for path in stage.iterdir()))
            files = _checksums(stage, names)
            content = {"format_version": FORMAT_VERSION, "step": step, "files": files, **state}
            run_on_main(lambda: (stage / STATE_FILE).write_text(json.dumps(content, indent=2), encoding="utf-8"))
        run_on_main(lambda: self._prune(step, keep))
        return target

    def _prune(self, step: int, keep: int | None) -> None:
        # Later ones can only be damaged, or the run would have resumed from them. They must not push this one out.
        for path in [path for path in self.paths() if _step(path) <= step][: -keep if keep else 0]:
            remove_folder(path, self.work_dir)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole."""
        paths = run_on_main(self.paths)
        for path in reversed(paths):
            try:
                return _open(path)
            except _DAMAGE as error:
                warn(f"{path} is damaged ({error}) and is passed over.")
        if paths:
            raise UserError(
                f"every checkpoint in {self.folder} is damaged. Restore one, or use another train.work_dir."
            )
        return None


def open_checkpoint(path: Path) -> Checkpoint:
    try:
        return _open(path)
    except _DAMAGE as error:
        raise UserError(f"{path} is not a whole checkpoint ({error}). Name a folder in a run's checkpoints/.") from None


def _step(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def _open(path: Path) -> Checkpoint:
    state = json.loads(run_on_main((path / STATE_FILE).read_bytes))
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {state['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade Espalier."
        )
    for name, found in _checksums(path, list(state["files"])).items():
        if found != state["files"][name]:
            raise ValueError(f"{name} has changed since it was written")
    return Checkpoint(path, state)


def _checksums(folder: Path, names: list[str]) -> dict[str, int]:
    return dict(
        zip(names, map_across_ranks(lambda part: [checksum(folder / name) for name in part], names), strict=True)
    )
