"""The hook that reports a run to an experiment tracker."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from framework.config import Checker
from framework.config.lora import split_commas
from framework.core import first_line, missing_extra, warn
from framework.core.files import read_json_file, write_text
from framework.core.log import CURVES, TRACKED_RUNS, metrics_of, read_log
from framework.hooks.base import Hook, Priority
from framework.hooks.tracker_clients import CLIENTS, TrackedRun
from framework.hooks.trainer_protocol import Trainer


def check_trackers(checker: Checker, names: str | Sequence[str]) -> None:
    """Record each tracker of `train.logging.report_to` whose client is not installed."""
    for name in split_commas(names):
        if find_spec(name) is None:
            checker.add("train.logging.report_to", missing_extra(name, name))


def _read_records(trainer: Trainer) -> dict[str, Any]:
    path = trainer.folder.path / TRACKED_RUNS
    return read_json_file(path) if path.exists() else {}


def _add_records(trainer: Trainer, records: Mapping[str, object]) -> None:
    write_text(trainer.folder.path / TRACKED_RUNS, json.dumps({**_read_records(trainer), **records}) + "\n")


@dataclass(eq=False)
class TrackerHook(Hook):
    """Copies each new line of the log to one tracker. A failure there never ends the run.

    Attributes:
        name: The tracker's key in `CLIENTS`.
        offset: How many bytes of the log the tracker has got. It is saved, so a resumed run sends what is missing.
        run: The run on the tracker, while it is open.
    """

    PRIORITY = Priority.VERY_LOW
    name: str
    offset: int = 0
    run: TrackedRun | None = None

    def state_dict(self) -> dict[str, Any]:
        return {self.name: self.offset}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.offset = state_dict.get(self.name, 0)

    def before_run(self, trainer: Trainer) -> None:
        self.is_working = trainer.is_main and trainer.step < trainer.max_iters
        self._guarded(partial(self._open, trainer))
        trainer.cleanup.push(lambda kind, error, trace: self._close(trainer, has_failed=kind is not None))

    def after_train_iter(self, trainer: Trainer) -> None:
        self._guarded(partial(self._copy, trainer))

    def _open(self, trainer: Trainer) -> None:
        client = CLIENTS[self.name]
        records = _read_records(trainer)
        run_id = records.get(self.name) if trainer.step else None
        # Such a tracker would keep the values of steps that the log has lost, so a new run there gets the whole log.
        if not client.takes_steps_again and records.get(self._step_key, math.inf) > trainer.step:
            run_id = None
        self.run = client(trainer.folder.path.resolve(), trainer.cfg.to_dict(), run_id)
        if self.run.id != run_id:
            self.offset = 0
        sent = {} if client.takes_steps_again else {self._step_key: trainer.step}
        _add_records(trainer, {self.name: self.run.id, **sent})

    @property
    def _step_key(self) -> str:
        """The name under which the latest step is recorded that the tracker may have got."""
        return f"{self.name}_step"

    def _copy(self, trainer: Trainer) -> None:
        assert self.run is not None
        lines = [line for line in read_log(trainer.log.path, self.offset) if line["mode"] in CURVES]
        if lines and not self.run.takes_steps_again:
            _add_records(trainer, {self._step_key: lines[-1]["step"]})
        for line in lines:
            curve = CURVES[line["mode"]]
            self.run.log(line["step"], {f"{curve}/{name}": value for name, value in metrics_of(line).items()})
        self.offset = trainer.log.size

    def _close(self, trainer: Trainer, has_failed: bool) -> None:
        self.after_train_iter(trainer)
        if self.run is not None:
            self.is_working = True
            self._guarded(partial(self.run.finish, has_failed))
        self.run = None
        self.is_working = False

    def _guarded(self, action: Callable[[], None]) -> None:
        if not self.is_working:
            return
        try:
            action()
        except (Exception, SystemExit) as error:  # A client can fail in any way.
            self.is_working = False
            warn(f"{self.name} has failed ({first_line(error)}), so its curves end here. Training and the log go on.")
