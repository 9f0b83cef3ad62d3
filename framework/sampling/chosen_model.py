"""Turns `--model` into the keys of a config, and the checkpoint whose weights are then loaded."""

from pathlib import Path

from framework.checkpoint import Checkpoint, open_checkpoint
from framework.checkpoint.store import STATE_FILE, work_dir_named
from framework.config import Config
from framework.config.schema import Train
from framework.core import UserError, say
from framework.core.runtime import distributed
from framework.models.manifest import read_manifest
from framework.run import resume_from
from framework.run.choice import Which, choose, is_work_folder
from framework.run.upgrade import upgraded

# What a run does to the model that it starts from. An export holds the result, and a checkpoint needs the same done.
_CHANGES = "lora", "freeze", "new_tokens", "quantization", "train_towers"


def choose_model(cfg: Config, name: str | None, which: Which | None) -> Checkpoint | None:
    """Change `cfg` to load the model `name`, and return the checkpoint to load on top of it, if there is one.

    Args:
        cfg: The config, before its check.
        name: An export, a checkpoint, a work folder or any other model. The default is where training starts.
        which: The model to take of a work folder.
    """
    path = work_dir_named(Path(name).expanduser()) if name is not None else None
    if path is not None and is_work_folder(path):
        path = _model_of_run(path, which)
        name = str(path)
    elif which:
        raise UserError(f"--{which}: it chooses among the models of a work folder. Name one with --model.")
    if path is None:
        origin = cfg.safe_get("train.resume_from")
        work_dir = Path(str(cfg.safe_get("train.work_dir", Train.work_dir)))
        return resume_from.find(origin, work_dir) if isinstance(origin, str) else None
    if isinstance(cfg.get("model"), str):
        cfg.model = {"name_or_path": cfg.model}
    if (path / STATE_FILE).exists() or path.parent.name == "checkpoints":
        return _with_checkpoint(cfg, path)
    is_export = read_manifest(lambda file: path / file if (path / file).is_file() else None)
    cfg.merge_from_dict({"model.name_or_path": name, "train.resume_from": None})
    for key in ("revision", *(_CHANGES if is_export else ("lora", "freeze", "train_towers"))):
        cfg.model.pop(key, None)
    return None


def _model_of_run(work_dir: Path, which: Which | None) -> Path:
    choice = choose(work_dir, which)
    model = choice.export or choice.checkpoint
    if model is None:
        raise UserError(f"--model: the run in '{work_dir}' has neither an export nor a checkpoint. Name another model.")
    say(f"{choice.sentence} It is in {model}")
    return model


def _with_checkpoint(cfg: Config, path: Path) -> Checkpoint:
    checkpoint = distributed.run_on_main(lambda: upgraded(open_checkpoint(path)))
    trained = checkpoint.state["config"]["model"]
    values = {f"model.{key}": trained.get(key) for key in _CHANGES if trained.get(key) or cfg.safe_get(f"model.{key}")}
    # Otherwise it may have moved, and the config says where it is. Its weights are compared either way.
    if Path(trained["name_or_path"]).expanduser().is_dir():
        values |= {"model.name_or_path": trained["name_or_path"], "model.revision": None}
    options = checkpoint.state["config"]["preprocessor"].get("image")
    if options and cfg.safe_get("preprocessor.image") is None:  # An export has them in its processor's files.
        values["preprocessor.image"] = options
    cfg.merge_from_dict(dict.fromkeys(values))
    # With `resume_from`, dataset.val_ratio holds out the rows that the checkpoint's run did.
    cfg.merge_from_dict({**values, "train.resume_from": str(path)})
    return checkpoint
