"""Keeps an export from being measured on rows that it was trained on."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.core import warn
from framework.run.work_folder import WorkFolder
from framework.trainers.trainer import EpochBasedTrainer


def require_held_out(trainer: EpochBasedTrainer, model: Path) -> None:
    """Check the split of `dataset.val_ratio` if `model` is an export of a run that read the same training files."""
    export = model.parent if model.name == "adapter" else model
    folder = WorkFolder(str(export.parent))
    if export in (folder.output, folder.output_best) and (run := folder.identity_of_outputs()):
        warn_of_trained_files(trainer, run, model)
        is_this_run = folder.path.resolve() == trainer.folder.path.resolve()
        if is_this_run or run["config"]["dataset"]["train"] == trainer.cfg.to_dict()["dataset"]["train"]:
            trainer.evaluator.require_held_out(run, model)


def warn_of_trained_files(trainer: EpochBasedTrainer, run: Mapping[str, Any], model: Path) -> None:
    """Warn if a validation file is one that the `run` of `model` was trained on."""
    if trainer.evaluator.takes_training_rows:
        return
    trained = _sources(run["config"]["dataset"]["train"])
    for name, *_ in sorted(trained & _sources(trainer.cfg.to_dict()["dataset"]["val"])):
        warn(f"{model} was trained on '{name}', which is evaluated here, so its figures will look too good.")


def _sources(given: object) -> set[tuple[str, ...]]:
    """Return the name and the part of each source in an entry, or in a list or a mapping of these."""
    if isinstance(given, str):
        given = {"name_or_path": given}
    if isinstance(given, Mapping) and "name_or_path" in given:
        return {
            (os.path.normpath(given["name_or_path"]), *(str(given.get(key)) for key in ("subset", "split", "sheet")))
        }
    parts = given.values() if isinstance(given, Mapping) else given if isinstance(given, list) else ()
    return {source for part in parts for source in _sources(part)}
