"""`train.resume_from`: what a run may take from the checkpoint of another."""

import itertools
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from framework.checkpoint import Checkpoint, CheckpointStore, open_checkpoint
from framework.checkpoint.store import work_dir_named
from framework.config.recipe import Difference
from framework.core import ConfigError, UserError
from framework.data import GlobalBatches
from framework.run.batches import PLACE_FILE, Place, RunBatches
from framework.run.upgrade import upgraded

# A checkpoint's weights mean something else under other values of these, except for the keys that follow.
_MEANING_OF_WEIGHTS = "model.", "peft_config.", "tokenizer."
_BESIDE_THE_WEIGHTS = "model.lora.dropout", "peft_config.lora_dropout", "model.revision"
# Whether each of these is on decides which tensors an optimizer keeps.
_SHAPING_STATE = "amsgrad", "centered", "momentum"


def find(name: str, work_dir: Path) -> Checkpoint:
    """Return the verified checkpoint that `train.resume_from` names. A work folder stands for its latest."""
    path = Path(name).expanduser()
    other_run = work_dir_named(path)
    if other_run.resolve() == work_dir.resolve() or path.resolve().is_relative_to(work_dir.resolve() / "checkpoints"):
        raise _in_use(work_dir)
    try:
        return upgraded(CheckpointStore(other_run).latest() or open_checkpoint(path))
    except UserError as error:
        raise ConfigError(f"train.resume_from: {error}") from None


def require_same_origin(own: Checkpoint, name: str | None, work_dir: Path) -> None:
    """Refuse a `train.resume_from` that the run in the work folder has not begun with, and so would pass over."""
    began_with = own.state["config"]["train"].get("resume_from")
    if name is not None and (began_with is None or _resolved(began_with) != _resolved(name)):
        raise _in_use(work_dir)


def _resolved(name: str) -> Path:
    return Path(name).expanduser().resolve()


def _in_use(work_dir: Path) -> ConfigError:
    return ConfigError(
        f"train.resume_from: it starts a new run, and '{work_dir}' holds one already. Set another train.work_dir, or "
        "remove this key to continue that run."
    )


def overrides(checkpoint: Path, work_dir: Path) -> str:
    """Return the words to add to a command, so that it goes on from `checkpoint` in a free folder beside `work_dir`."""
    stem = work_dir if work_dir.name not in ("", "..") else work_dir.resolve()
    folders = (Path(f"{stem}-{number}") for number in itertools.count(2))
    free = next(folder for folder in folders if not folder.exists())
    return shlex.join([f"train.resume_from={checkpoint}", f"train.work_dir={free}"])


def obstacles(changes: Sequence[Difference]) -> list[Difference]:
    """Return the changes under which a checkpoint's weights would be those of another model."""
    of_model = (change for change in changes if f"{change.key}.".startswith(_MEANING_OF_WEIGHTS))
    return [change for change in of_model if change.key not in _BESIDE_THE_WEIGHTS]


def place_of(checkpoint: Checkpoint, batches: RunBatches) -> Place:
    """Return a checkpoint's place in the data. If it has recorded none, its rows are taken to be those of `batches`."""
    if PLACE_FILE in checkpoint.state["files"]:
        return Place.load(checkpoint.path)
    train = checkpoint.state["config"]["train"]
    loader = train["dataloader"]
    size = loader["global_batch_size"]
    theirs = GlobalBatches(
        batches.rows, size, loader["shuffle"], train["seed"], train.get("train_iters_per_epoch"), None, batches.weights
    )
    epoch, step_in_epoch = divmod(checkpoint.state["step"], theirs.steps_per_epoch)
    return Place.of(batches.rows, epoch, theirs.order(epoch)[: step_in_epoch * size])


def has_same_optimizer_state(saved: Mapping[str, Any], present: Mapping[str, Any]) -> bool:
    """Return whether the optimizers of two identities keep the same tensors, whatever their rates."""
    return _kind_of_optimizer(saved) == _kind_of_optimizer(present) or (
        # An identity without this entry does not show whether the run was given an optimizer.
        "optimizers" not in saved["identity"] and present["identity"]["optimizers"]["optimizer"] is not None
    )


def _kind_of_optimizer(identity: Mapping[str, Any]) -> list[object]:
    given = identity["identity"].get("optimizers", {}).get("optimizer")
    settings = {"type": given["type"], **given["group 0"]} if given else identity["config"]["train"]["optimizer"]
    name = "AdamW" if settings["type"] == "Adam" else settings["type"]
    return [name, *(bool(settings.get(key)) for key in _SHAPING_STATE)]
