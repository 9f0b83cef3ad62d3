"""A run's work folder: its lock, its log, and the files that the run writes there."""

import glob
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import filelock

from framework.checkpoint import Checkpoint, CheckpointStore
from framework.checkpoint.store import STATE_FILE
from framework.config import MODEL_ROLES, Config, RunConfig
from framework.core import ConfigError, UserError, warn
from framework.core.files import read_json_file, remove_folder, write_text, writing
from framework.core.log import PROMPTS, ROLLOUTS, SERVED_WEIGHTS, TRACKED_RUNS, RunLog
from framework.core.runtime import distributed
from framework.data import TokenizedSet
from framework.run.identity import nested_values
from framework.run.upgrade import upgrade, upgraded

_IDENTITY = "identity.json"
# The folder that holds an overwritten run until the new one's first step: while its files move, and once all are there.
_MOVING = ".overwritten-in-part"
_SET_ASIDE = ".overwritten"
# All that a run writes besides its checkpoints.
_WRITTEN = (
    *("output", "output_best", "output-adapter", "output-unverified", "output_best-unverified", SERVED_WEIGHTS),
    *("predictions/*-step-????????.jsonl", f"{ROLLOUTS}/step-????????.jsonl", "tensorboard/events.*.espalier"),
    *("config.json", _IDENTITY, PROMPTS, TRACKED_RUNS, "dropped.jsonl", "log.jsonl"),
)


class WorkFolder:
    """Names the folder's parts. Nothing is written before `claim`."""

    def __init__(self, work_dir: str) -> None:
        self.path = path = Path(work_dir).expanduser()
        self.log = RunLog(path / "log.jsonl", distributed.is_main())
        self.checkpoints = CheckpointStore(path)
        self.output = path / "output"
        self.output_best = path / "output_best"

    @contextmanager
    def claim(self, overwriting: RunConfig | None = None) -> Iterator[None]:
        """Lock the folder, and check that all ranks see it.

        With the config of a run that is `overwriting`, the run that is here is set aside. It is put back unless the
        block calls `remove_overwritten_run`, and after a kill by the next claim.
        """
        with distributed.entered_on_main(self._locked()) as token:
            if not all(distributed.gather(token is None or distributed.wait_for(self.path / token))):
                raise ConfigError(f"train.work_dir: not all ranks see the same '{self.path}'. Use a shared folder.")
            if overwriting is not None:
                distributed.run_on_main(lambda: self._set_run_aside(overwriting))
            yield

    def files_of_run(self, cfg: RunConfig) -> list[Path]:
        """Return what a run has written here, the log last. Refuse a new run's `cfg` that reads any of it."""
        paths = self._run_paths()
        for key in (*MODEL_ROLES, "dataset", "preprocessor", "train.rewards"):
            for name in (value for value in nested_values(cfg.safe_get(key)) if isinstance(value, str)):
                read = [Path(found).resolve() for found in glob.glob(os.path.expanduser(name))]
                if any(one.is_relative_to(path.resolve()) for one in read for path in paths):
                    raise ConfigError(
                        f"{key}: it reads '{name}', which overwriting would remove. Move that, or use another folder."
                    )
        return paths

    def _run_paths(self) -> list[Path]:
        return [*self.checkpoints.paths(), *(path for pattern in _WRITTEN for path in self.path.glob(pattern))]

    def _set_run_aside(self, cfg: RunConfig) -> None:
        paths = self.files_of_run(cfg)
        with writing(self.path):
            (self.path / _MOVING).mkdir()
            for path in paths:
                path.rename(self.path / _MOVING / quote(str(path.relative_to(self.path)), safe=""))
            (self.path / _MOVING).rename(self.path / _SET_ASIDE)

    def _put_run_back(self) -> None:
        """Undo `_set_run_aside`, however far that or an earlier call of this has got."""
        moving = self.path / _MOVING
        if (self.path / _SET_ASIDE).exists():
            for path in self._run_paths():  # These are of the new run, which has taken no step.
                if path.is_dir() and not path.is_symlink():
                    remove_folder(path, self.path)
                else:
                    path.unlink()
            (self.path / _SET_ASIDE).rename(moving)
        if moving.exists():
            # The log goes first, since it shows that the others are a run's.
            for path in sorted(moving.iterdir(), key=lambda path: path.name != self.log.path.name):
                path.rename(self.path / unquote(path.name))
            moving.rmdir()

    def remove_overwritten_run(self) -> None:
        """Delete the run that `claim` has set aside, if any, now that the new one has taken a step."""
        if (self.path / _SET_ASIDE).exists():
            remove_folder(self.path / _SET_ASIDE, self.path)

    def require_no_foreign_files(self) -> None:
        """Refuse a folder in which something else than a run has written files with a run's names."""
        holds_a_run = self.log.path.exists() or self.checkpoints.paths()
        taken = [
            name for name in ("config.json", _IDENTITY, PROMPTS, "output", "output_best") if (self.path / name).exists()
        ]
        if taken and not holds_a_run:
            raise ConfigError(
                f"train.work_dir: '{self.path}' has a '{taken[0]}' that no run wrote, and it would be overwritten. "
                "Use another folder."
            )

    @contextmanager
    def _locked(self) -> Iterator[str | None]:
        """Lock the folder. With several ranks, also leave a file there for the others to find, and yield its name."""
        self.require_no_foreign_files()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock", timeout=0).acquire()
        except filelock.Timeout:
            raise ConfigError(f"train.work_dir: another run is using '{self.path}'. Use another folder.") from None
        except OSError as error:
            raise ConfigError(f"train.work_dir: cannot write to '{self.path}' ({error.strerror}).") from None
        with lock, ExitStack() as on_leaving:
            self._put_run_back()
            on_leaving.callback(self._put_run_back)
            for earlier in self.path.glob(".run-*"):
                earlier.unlink()
            token = f".run-{uuid.uuid4().hex}" if distributed.world_size() > 1 else None
            if token:
                with writing(self.path):
                    (self.path / token).touch()
            yield token

    def protect_models(self, cfg: RunConfig) -> None:
        """Refuse a run whose export would overwrite the model or the reference model that it reads."""
        outputs = self.output.resolve(), self.output_best.resolve()
        for key, section in cfg.models.items():
            if any(map(Path(section.name_or_path).expanduser().resolve().is_relative_to, outputs)):
                raise ConfigError(f"train.work_dir: this run's export would overwrite its {key}. Use another folder.")

    def latest_checkpoint(self) -> Checkpoint | None:
        """Return the newest intact checkpoint, in the present form. All ranks call it together."""
        checkpoint = self.checkpoints.latest()
        return upgraded(checkpoint) if checkpoint else None

    def saved_state(self) -> dict[str, Any] | None:
        """Return the state of the run in this folder, if there is one, without verifying any checkpoint."""
        damage = AttributeError, KeyError, TypeError, ValueError, UserError  # It is reported when the run resumes.
        for path in reversed(self.checkpoints.paths()):
            with suppress(*damage):
                return upgrade(read_json_file(path / STATE_FILE), self.path)
        with suppress(*damage):
            return self.identity_of_outputs()
        return None

    def identity_of_outputs(self) -> dict[str, Any] | None:
        """Return the identity of the run whose exports are here, or None if there are none."""
        if not (self.output.exists() or self.output_best.exists()):
            return None
        if (self.path / _IDENTITY).exists():
            return upgrade(read_json_file(self.path / _IDENTITY), self.path)
        config = self.path / "config.json"
        return upgrade({"config": read_json_file(config)}, self.path) if config.exists() else None

    def begin(self, identity: Mapping[str, Any], checkpoint: Checkpoint | None, sets: Sequence[TokenizedSet]) -> None:
        """Cut the log back to `checkpoint`, and write the config, the identity and the list of dropped rows."""
        dropped = (
            json.dumps({"dataset": data.name, "row": row.row, "place": row.place, "reason": row.reason}) + "\n"
            for data in sets
            for row in data.dropped
        )
        with writing(self.path):
            self.log.rewind(checkpoint.state["log_size"] if checkpoint else 0)
            Config(identity["config"]).dump(self.path / "config.json")
            write_text(self.path / _IDENTITY, json.dumps(identity, indent=2) + "\n")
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
