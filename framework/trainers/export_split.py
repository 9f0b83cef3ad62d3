"""Keeps an export from being measured on rows that it was trained on."""

from pathlib import Path

from framework.run.work_folder import WorkFolder
from framework.trainers.trainer import EpochBasedTrainer


def require_held_out(trainer: EpochBasedTrainer, model: Path) -> None:
    """Check the split of `dataset.val_ratio` if `model` is an export of a run that read the same training files."""
    export = model.parent if model.name == "adapter" else model
    folder = WorkFolder(str(export.parent))
    if export in (folder.output, folder.output_best) and (run := folder.identity_of_outputs()):
        is_this_run = folder.path.resolve() == trainer.folder.path.resolve()
        if is_this_run or run["config"]["dataset"]["train"] == trainer.cfg.to_dict()["dataset"]["train"]:
            trainer.evaluator.require_held_out(run, model)
