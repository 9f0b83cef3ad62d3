"""`RunExports`: keeps the exports of a work folder in step with its run, and tells which of them are current.

The record of a run's export has the `folder` name that the run gave it, its `step`, and `is_stale` once the run has
gone back to before that step.
"""

import itertools
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from framework.core.log import SERVED_WEIGHTS, Line, read_log
from framework.core.model_files import is_document
from framework.core.owned import RECORD, Record, remove_folder, staged_folder
from framework.run.layout import EARLIER_BEST, LOG, OUTPUT, OUTPUT_BEST
from framework.run.upgrade_records import export_record

_NAMES = re.compile(rf"output(_best)?(-adapter|-unverified)?(-\d+)?|{re.escape(EARLIER_BEST)}|{SERVED_WEIGHTS}")


def is_runs(folder: Path) -> bool:
    """Return whether a run has written this folder under this name. A copy or an `espalier export` is the user's."""
    return Record.read(folder).about.get("folder") == folder.name


def free_name(folder: Path, may_be_runs: bool = True) -> Path:
    """Return `folder`, or if it is taken, the first such name with a number. The run's own may count as free."""
    numbered = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
    names = itertools.chain([folder], numbered)
    return next(path for path in names if not path.exists() or (may_be_runs and is_runs(path)))


@dataclass(frozen=True)
class RunExports:
    """The exports in the work folder `path`."""

    path: Path

    def folders(self) -> list[Path]:
        """Return the folders of models that the run has written by itself."""
        return [path for path in sorted(self.path.glob("*")) if _NAMES.fullmatch(path.name) and is_runs(path)]

    def record(self, name: str) -> Record:
        """Return the record of the run's export `name`, which is empty if there is none."""
        folder = self.path / name
        if not (self.path / RECORD).exists() and not (folder / RECORD).exists():
            return export_record(folder)
        return Record.read(folder) if is_runs(folder) else Record(folder)

    def step_of(self, name: str) -> int | None:
        """Return the step of the export `name`, or None unless it is whole and of a step that the run still has."""
        record = self.record(name)
        return None if record.about.get("is_stale") or record.lacks() else record.about.get("step")

    def best_line(self) -> Line | None:
        """Return what the log says of the best evaluation so far: its `step`, `metric_key` and `value`."""
        return next(reversed(list(read_log(self.path / LOG, mode="best"))), None)

    def keep_earlier_best(self, saved_step: int) -> None:
        """Before `output_best/` is replaced, keep its model if a run that resumes from `saved_step` would need it."""
        step = self.step_of(OUTPUT_BEST)
        if step is not None and step <= saved_step:
            self._link(OUTPUT_BEST, EARLIER_BEST)

    def drop_earlier_best(self, saved_step: int) -> None:
        """Remove what `keep_earlier_best` has kept, if the checkpoint of `saved_step` knows the present best."""
        if (self.step_of(OUTPUT_BEST) or 0) <= saved_step:
            remove_folder(self.path / EARLIER_BEST, self.path)

    def rewind(self, step: int) -> None:
        """Follow the run and its log back to `step`. Put back the best model of then, and mark later ones as stale."""
        best = self.best_line()
        if best and self.step_of(OUTPUT_BEST) != best["step"] == self.step_of(EARLIER_BEST):
            self._link(EARLIER_BEST, OUTPUT_BEST)
        for name in (OUTPUT, OUTPUT_BEST, EARLIER_BEST):
            if (self.step_of(name) or 0) > step:
                record = self.record(name)
                record.about["is_stale"] = True
                record.save()

    def _link(self, source: str, target: str) -> None:
        """Give the export `target` the files of `source`, unless the user has changed its model."""
        record = self.record(source)
        names = record.owned()
        if not all(map(is_document, record.files.keys() - names)):
            return
        with staged_folder(self.path / target, self.path, record.about | {"folder": target}) as stage:
            for name in names:
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(record.folder / name, stage / name)
                except OSError:  # Not every file system has links.
                    shutil.copyfile(record.folder / name, stage / name)
