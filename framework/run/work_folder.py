"""A run's work folder: its lock, its log, and the files that the run writes there."""

import json
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from framework.checkpoint import Checkpoint, CheckpointStore
from framework.checkpoint.store import STATE_FILE
from framework.config import Config, RunConfig
from framework.core import ConfigError, UserError, say, warn
from framework.core.files import is_in_place, pinned, read_json_file, write_text, writing
from framework.core.log import PROMPTS, TRACKED_RUNS, RunLog
from framework.core.model_files import holds_weights
from framework.core.owned import Record, clear_up
from framework.core.runtime import distributed
from framework.data import TokenizedSet
from framework.run import overwriting as overwritten
from framework.run.exports import RunExports
from framework.run.layout import (
    CONFIG,
    DROPPED,
    EVALUATIONS,
    IDENTITY,
    LOG,
    OUTPUT,
    OUTPUT_BEST,
    PREDICTIONS,
    STEP_FILE,
    is_log,
)
from framework.run.upgrade import upgrade, upgraded
from framework.run.upgrade_records import missing_records

# The files by which rank 0 shows the others that they see the same folder.
_TOKENS = ".run-" + "[0-9a-f]" * 32


class WorkFolder:
    """Names the folder's parts, and writes them through its `Record`. A run writes nothing before `claim`.

    Attributes:
        is_claimed: Whether a run of this process holds the folder.
    """

    def __init__(self, work_dir: str) -> None:
        self.path = path = Path(work_dir).expanduser()
        self.log = RunLog(path / LOG, distributed.is_main())
        self.checkpoints = CheckpointStore(path)
        self.exports = RunExports(path)
        self.output = path / OUTPUT
        self.output_best = path / OUTPUT_BEST
        self.is_claimed = False

    @contextmanager
    def claim(self, overwriting: RunConfig | None = None) -> Iterator[None]:
        """Lock the folder, and check that all ranks see it. Writes fail if it is renamed or removed meanwhile.

        With the config of a run that is `overwriting`, the run that is here is set aside. It is put back unless the
        block calls `remove_overwritten_run`, and after a kill by the next claim.
        """
        with distributed.entered_on_main(self._locked()) as token, ExitStack() as on_leaving:
            if not all(distributed.gather(token is None or distributed.wait_for(self.path / token))):
                raise ConfigError(f"train.work_dir: not all ranks see the same '{self.path}'. Use a shared folder.")
            if not distributed.is_main():
                on_leaving.enter_context(pinned(self.path))
            if overwriting is not None:
                distributed.run_on_main(lambda: overwritten.set_run_aside(self.path, overwriting))
            self.is_claimed = True
            on_leaving.callback(setattr, self, "is_claimed", False)
            yield

    def files_of_run(self, cfg: RunConfig) -> list[Path]:
        """Return the files that a run has written here. Refuse a new run's `cfg` that reads any of them."""
        return overwritten.files_of_run(self.path, cfg)

    def remove_overwritten_run(self) -> None:
        """Delete the run that `claim` has set aside, if any, now that the new one has taken a step."""
        overwritten.remove_run_set_aside(self.path)

    @property
    def saved_step(self) -> int:
        """The step of the newest checkpoint, which is not verified, or 0."""
        return max((int(path.name.removeprefix("step-")) for path in self.checkpoints.paths()), default=0)

    def require_no_foreign_files(self) -> None:
        """Refuse a folder in which something else than a run has written files that a run would take for its own."""
        if not overwritten.is_under_way(self.path) and (name := next(self._foreign_names(), None)):
            raise ConfigError(
                f"train.work_dir: '{self.path}' has a '{name}' that no run wrote, and a run needs that name. Move it, "
                "or use another folder."
            )

    def _foreign_names(self) -> Iterator[str]:
        records = {record.folder: record for record in missing_records(self.path)}
        own = records.get(self.path) or Record.read(self.path)
        has_checkpoint = any(path in records or Record.read(path).files for path in self.checkpoints.paths())
        if self.log.path.exists() and not (is_log(self.log.path) or (has_checkpoint and LOG in own.files)):
            yield LOG
        has_started = self.log.size > 0 or has_checkpoint or own.owns(CONFIG)
        if not has_started:
            names = CONFIG, IDENTITY, PROMPTS, DROPPED, TRACKED_RUNS, OUTPUT, OUTPUT_BEST
            yield from (name for name in names if (self.path / name).exists() and not own.owns(name))
            yield from (path.relative_to(self.path).as_posix() for path in self.checkpoints.paths())
        for folder in (self.output, self.output_best):
            if folder.is_file() or (holds_weights(folder) and not self.exports.record(folder.name).files):
                yield folder.name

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
        with lock, pinned(self.path), ExitStack() as on_leaving:
            token = f".run-{uuid.uuid4().hex}" if distributed.world_size() > 1 else None
            with writing(self.path):
                clear_up(self.path)
                overwritten.put_run_back(self.path)
                self.complete_records()
                for earlier in self.path.glob(_TOKENS):
                    earlier.unlink()
                if token:
                    (self.path / token).touch()
            on_leaving.callback(self._leave)
            yield token

    def complete_records(self) -> None:
        """Write the records that an earlier release, or a killed run, has left out."""
        self.path.mkdir(parents=True, exist_ok=True)
        for record in missing_records(self.path):
            record.save()
        self.exports.settle()

    def _leave(self) -> None:
        if is_in_place(self.path):
            with writing(self.path):
                clear_up(self.path)
                overwritten.put_run_back(self.path)
                self.exports.drop_earlier_best(self.saved_step)

    def protect_models(self, cfg: RunConfig) -> None:
        """Refuse a run whose export would overwrite a model that it reads, or the base of such an adapter."""
        outputs = self.output.resolve(), self.output_best.resolve()
        for key, section in cfg.models.items():
            read = Path(section.name_or_path).expanduser().resolve(), *overwritten.paths_read(section.name_or_path)
            if any(path.is_relative_to(output) for path in read for output in outputs):
                raise ConfigError(f"train.work_dir: this run's export would overwrite its {key}. Use another folder.")

    def require_no_longer_run(self, checkpoint: Checkpoint | None, max_steps: int) -> None:
        """Refuse to start again without a `checkpoint`, if a model of more than `max_steps` steps would be replaced."""
        for name in (OUTPUT, OUTPUT_BEST) if checkpoint is None else ():
            if (step := self.exports.record(name).about.get("step") or 0) > max_steps:
                raise ConfigError(
                    f"train.max_iters, train.max_epochs: they end the run at step {max_steps}, but "
                    f"'{self.path / name}' holds the model of step {step}, and there is no checkpoint to go on from. "
                    "Set another train.work_dir, or replace that model with --overwrite."
                )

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
        if not (holds_weights(self.output) or holds_weights(self.output_best)):
            return None
        if (self.path / IDENTITY).exists():
            return upgrade(read_json_file(self.path / IDENTITY), self.path)
        config = self.path / CONFIG
        return upgrade({"config": read_json_file(config)}, self.path) if config.exists() else None

    def begin(self, identity: Mapping[str, Any], checkpoint: Checkpoint | None, sets: Sequence[TokenizedSet]) -> None:
        """Take the folder back to `checkpoint`, and write the config, the identity and the list of dropped rows."""
        dropped = (
            json.dumps({"dataset": data.name, "row": row.row, "place": row.place, "reason": row.reason}) + "\n"
            for data in sets
            for row in data.dropped
        )
        step = checkpoint.state["step"] if checkpoint else 0
        with writing(self.path):
            record = Record.read(self.path)
            record.files[LOG] = []
            if identity["config"]["train"]["logging"]["report_to"]:
                record.files[TRACKED_RUNS] = []
            steps = {name: int(found[1]) for name in record.files if (found := STEP_FILE.fullmatch(name))}
            record.remove([name for name in steps if steps[name] > step or checkpoint is None])
            if not any(data.dropped for data in sets):
                record.remove([DROPPED])
            record.save()
            self.log.rewind(checkpoint.state["log_size"] if checkpoint else 0)
            if record.owns(CONFIG) or not (self.path / CONFIG).exists():
                record.write(CONFIG, Config(identity["config"]).dump())
            else:
                say(f"{self.path / CONFIG} is not as a run wrote it, so it stays. The run's config is in {IDENTITY}.")
            record.write(IDENTITY, json.dumps(identity, indent=2) + "\n")
            if any(data.dropped for data in sets):
                record.write(DROPPED, dropped)
            self.exports.rewind(step)

    def write_prompts(
        self, model: Mapping[str, Any], prompts: Sequence[Mapping[str, Any]], image_options: Mapping[str, Any]
    ) -> None:
        content = {"model": model, "prompts": prompts, **({"image_options": image_options} if image_options else {})}
        with writing(self.path):
            Record.read(self.path).write(PROMPTS, json.dumps(content))

    def write_predictions(self, set_name: str, step: int, lines: Sequence[Mapping[str, Any]]) -> None:
        """Save an evaluation's answers. Those of one that is no part of the run replace no file, and are kept apart."""
        if not distributed.is_main():
            return
        stem = f"{set_name or 'val'}-step-{step:08d}"
        text = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
        path = self.path / PREDICTIONS / f"{stem}.jsonl"
        if not self.is_claimed and (self.log.path.exists() or path.exists()):
            path = self.path / EVALUATIONS / f"{stem}-{zlib.crc32(text.encode(errors='replace')):08x}.jsonl"
        try:
            if self.is_claimed:
                Record.read(self.path).write(path.relative_to(self.path).as_posix(), text)
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                write_text(path, text)
            say(f"the answers are in {path}")
        except OSError as error:
            warn(f"cannot write {path} ({error.strerror}), so these predictions are not saved.")
