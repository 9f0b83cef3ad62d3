"""`RunExports`: keeps the exports of a work folder in step with its run, and tells which of them are current.

An export's own record has its `step` and `settings`. The work folder's record lists the exports that the run has
written, each with the stamp of that record and whether the run has gone back to before its step. Any other folder,
such as a copy or the result of `espalier export`, is the user's.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.core.files import is_in_place
from framework.core.log import Line, read_log
from framework.core.model_files import is_document
from framework.core.owned import RECORD, Record, is_being_replaced, numbered_names, remove_folder, staged_folder, stamp
from framework.run.layout import EARLIER_BEST, EXPORTS, LOG, OUTPUT, OUTPUT_BEST, is_log
from framework.run.upgrade_records import export_record


@dataclass(frozen=True)
class RunExports:
    """The exports in the work folder `path`."""

    path: Path

    def folders(self) -> list[Path]:
        """Return the folders of the exports that the run has written."""
        return [self.path / name for name in self._entries() if self.record(name).files]

    def record(self, name: str) -> Record:
        """Return the record of the run's export `name`, which is empty if there is none."""
        folder = self.path / name
        if not (self.path / RECORD).exists() and is_log(self.path / LOG):  # The run is an earlier release's.
            return Record.read(folder) if (folder / RECORD).exists() else export_record(folder)
        entry = self._entries().get(name)
        if entry and (folder / RECORD).exists() and entry["record"] in (None, stamp(folder / RECORD)):
            return Record.read(folder)
        return Record(folder)

    def step_of(self, name: str) -> int | None:
        """Return the step of the export `name`, or None unless it is whole and of a step that the run still has."""
        record = self.record(name)
        is_stale = self._entries().get(name, {}).get("is_stale")
        return None if is_stale or record.lacks() else record.about.get("step")

    def free_folder(self, name: str) -> Path:
        """Return the folder `name`, or if the user has something there, the first such with a number."""
        return next(one for one in numbered_names(self.path / name) if not one.exists() or self.record(one.name).files)

    @contextmanager
    def writing(self, *names: str) -> Iterator[None]:
        """List as the run's whichever of these exports the block writes. If it succeeds, the first is current."""
        entries = self._entries()
        self._save(entries | {name: {**entries.get(name, {}), "record": None} for name in names})
        try:
            yield
            self._save(self._entries() | {names[0]: {"record": None}})
        finally:
            if is_in_place(self.path):
                self.settle()

    def settle(self) -> None:
        """Take the stamps of the exports that were being written, and forget those that are gone or the user's."""
        entries = self._entries()
        stamps = {folder.name: stamp(folder / RECORD) for folder in self.folders()}
        unfinished = {name: entries[name] for name in entries if is_being_replaced(self.path / name, self.path)}
        self._save({name: {**entries[name], "record": stamps[name]} for name in stamps} | unfinished)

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
            self.settle()

    def rewind(self, step: int) -> None:
        """Follow the run and its log back to `step`. Put back the best model of then, and mark later ones as stale."""
        best = self.best_line()
        if best and self.step_of(OUTPUT_BEST) != best["step"] == self.step_of(EARLIER_BEST):
            self._link(EARLIER_BEST, OUTPUT_BEST)
        for name in (OUTPUT, OUTPUT_BEST, EARLIER_BEST):
            if (self.step_of(name) or 0) > step:
                entries = self._entries()
                self._save(entries | {name: {**entries[name], "is_stale": True}})

    def _entries(self) -> dict[str, dict[str, Any]]:
        listed = Record.read(self.path).about.get(EXPORTS, {})
        return {name: entry for name, entry in listed.items() if Path(name).name == name != ".."}

    def _save(self, entries: dict[str, dict[str, Any]]) -> None:
        if entries != self._entries():
            record = Record.read(self.path)
            record.about[EXPORTS] = entries
            record.save()

    def _link(self, source: str, target: str) -> None:
        """Give the export `target` the files of `source`, unless the user has changed its model."""
        record = self.record(source)
        names = record.owned()
        if not all(map(is_document, record.files.keys() - names)):
            return
        with self.writing(target), staged_folder(self.path / target, self.path, record.about) as stage:
            for name in names:
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
                try:
                    os.link(record.folder / name, stage / name)
                except OSError:  # Not every file system has links.
                    shutil.copyfile(record.folder / name, stage / name)
