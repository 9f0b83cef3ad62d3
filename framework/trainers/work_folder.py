"""A run's work folder: its lock, its log, and the files that the run writes there."""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from framework.checkpoint import Checkpoint, CheckpointStore
from framework.core.config import Config
from framework.core.console import warn
from framework.core.errors import ConfigError
from framework.core.files import staged_folder, write_text, writing
from framework.core.log import PROMPTS, RunLog
from framework.core.runtime import distributed
from framework.data import TokenizedSet


class WorkFolder:
    """Names the folder's parts. Nothing is written before `claim`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = RunLog(path / "log.jsonl", distributed.is_main())
        self.checkpoints = CheckpointStore(path)
        self.output, self.output_best = path / "output", path / "output_best"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the folder against other runs, and check that all ranks see it."""
        with distributed.entered_on_main(self._locked()) as token:
            marker = self.path / ".run"
            if not all(distributed.gather(token is None or (marker.exists() and marker.read_text() == token))):
                raise ConfigError(f"train.work_dir: not all ranks see the same '{self.path}'. Use a shared folder.")
            yield

    @contextmanager
    def _locked(self) -> Iterator[str | None]:
        """Lock the folder. With several ranks, also leave a random token in it for the others to find, and yield it."""
        holds_a_run = self.log.path.exists() or self.checkpoints.paths()
        taken = [name for name in ("config.json", PROMPTS, "output", "output_best") if (self.path / name).exists()]
        if taken and not holds_a_run:
            raise ConfigError(
                f"train.work_dir: '{self.path}' has a '{taken[0]}' that no run wrote, and it would be overwritten. "
                "Use another folder."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock", timeout=0).acquire()
        except filelock.Timeout:
            raise ConfigError(f"train.work_dir: another run is using '{self.path}'. Use another folder.") from None
        except OSError as error:
            raise ConfigError(f"train.work_dir: cannot write to '{self.path}' ({error.strerror}).") from None
        with lock:
            token = uuid.uuid4().hex if distributed.world_size() > 1 else None
            if token:
                write_text(self.path / ".run", token)
            yield token

    def protect_models(self, cfg: Config) -> None:
        """Refuse a run whose export would overwrite the model or the reference model that it reads."""
        outputs = self.output.resolve(), self.output_best.resolve()
        for key in ("model", "ref_model"):
            if cfg[key] and any(map(Path(cfg[key].name_or_path).expanduser().resolve().is_relative_to, outputs)):
                raise ConfigError(f"train.work_dir: this run's export would overwrite its {key}. Use another folder.")

    def begin(self, cfg: Config, checkpoint: Checkpoint | None, sets: Sequence[TokenizedSet]) -> None:
        """Cut the log back to `checkpoint`, and write the config and the list of dropped rows."""
        dropped = (
            json.dumps({"dataset": data.name, "row": row.row, "place": row.place, "reason": row.reason}) + "\n"
            for data in sets
            for row in data.dropped
        )
        with writing(self.path):
            self.log.rewind(checkpoint.state["log_size"] if checkpoint else 0)
            cfg.dump(self.path / "config.json")
            if any(data.dropped for data in sets):
                write_text(self.path / "dropped.jsonl", dropped)
            else:
                (self.path / "dropped.jsonl").unlink(missing_ok=True)

    def write_prompts(self, model: Mapping[str, Any], prompts: Sequence[Mapping[str, Any]]) -> None:
        with writing(self.path):
            write_text(self.path / PROMPTS, json.dumps({"model": model, "prompts": prompts}))

    def write_predictions(self, set_name: str, step: int, lines: Sequence[Mapping[str, Any]]) -> None:
        if not distributed.is_main():
            return
        path = self.path / "predictions" / f"{set_name or 'val'}-step-{step:08d}.jsonl"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines))
        except OSError as error:
            warn(f"cannot write {path} ({error.strerror}), so these predictions are not saved.")

    @contextmanager
    def writing_output(self, target: Path) -> Iterator[Path]:
        """Yield an empty folder that replaces `target` once it is completely on disk."""
        with writing(target), staged_folder(target, self.path) as stage:
            yield stage
