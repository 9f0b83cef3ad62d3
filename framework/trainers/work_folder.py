"""A run's folder: who may use it, which run may continue in it, and its log."""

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
from framework.core.errors import ConfigError, UserError, bullets
from framework.core.files import staged_folder, write_text, writing
from framework.core.log import PROMPTS, RunLog
from framework.core.runtime import distributed
from framework.data import TokenizedSet

# What may differ when a run continues. Models and data are compared by content, so their files may move.
_MAY_CHANGE = {
    *("framework", "task", "pipeline", "plugins", "device", "parallel", "megatron", "evaluation"),
    *(f"{model}.{key}" for model in ("model", "ref_model") for key in ("name_or_path", "hub", "trust_remote_code")),
    *(f"dataset.{key}" for key in ("train", "val", "on_bad_row", "encoding")),
    *(f"train.{key}" for key in ("work_dir", "max_epochs", "max_iters", "logging", "checkpoint", "hooks", "export")),
    *(f"train.dataloader.{key}" for key in ("max_tokens", "batch_size_per_gpu")),
    *(f"train.optimizer.{key}" for key in ("fused", "foreach", "options.cumulative_iters")),
    "train.activation_checkpointing",
    "train.compile",
}


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = RunLog(path / "log.jsonl", distributed.is_main())
        self.checkpoints = CheckpointStore(path)
        self.output, self.output_best = path / "output", path / "output_best"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder for this run alone."""
        with distributed.entered_on_main(self._locked()) as token:
            marker = self.path / ".run"
            if not all(distributed.gather(token is None or (marker.exists() and marker.read_text() == token))):
                raise ConfigError(f"train.work_dir: not all ranks see the same '{self.path}'. Use a shared folder.")
            yield

    @contextmanager
    def _locked(self) -> Iterator[str | None]:
        """With several ranks, yields what it has left in the folder for them to find."""
        is_ours = self.log.path.exists() or self.checkpoints.paths()
        taken = [name for name in ("config.json", PROMPTS, "output", "output_best") if (self.path / name).exists()]
        if taken and not is_ours:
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

    def check_recipe(self, checkpoint: Checkpoint, cfg: Config, contents: Mapping[str, str]) -> None:
        """Refuse to continue a run that had other settings, or other `contents` behind the same keys."""
        changes = list(_changes(checkpoint.state["config"], cfg.to_dict(), ""))
        before = checkpoint.state["contents"]
        changes += [f"{key}: its content differs" for key, value in contents.items() if before.get(key, value) != value]
        if changes:
            raise UserError(
                f"'{self.path}' holds a run with another recipe:\n{bullets(changes)}\n"
                "Change these back to continue it, or set another train.work_dir to start anew."
            )

    def begin(self, cfg: Config, checkpoint: Checkpoint | None, sets: Sequence[TokenizedSet]) -> None:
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
        with writing(target), staged_folder(target, self.path) as stage:
            yield stage


def _changes(before: Any, now: Any, key: str) -> Iterator[str]:
    if key in _MAY_CHANGE:
        return
    if isinstance(before, dict) and isinstance(now, dict):
        # A key that only one side has came with another release, or with another `type`, which is itself reported.
        for name in (name for name in now if name in before):
            yield from _changes(before[name], now[name], f"{key}.{name}" if key else name)
    elif before != now:
        yield f"{key}: was {json.dumps(before)[:80]}, now {json.dumps(now)[:80]}"
