"""`espalier eval`: evaluates a checkpoint or the untrained model, and prints the metrics as JSON."""

import argparse
import gc
import json
from pathlib import Path
from typing import TYPE_CHECKING

from framework.cli.arguments import add_config_arguments, trainer_from
from framework.cli.choice import add_choice_arguments
from framework.core import UserError, say, warn

if TYPE_CHECKING:
    from framework.checkpoint import Checkpoint
    from framework.trainers import EpochBasedTrainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--checkpoint", metavar="FOLDER", help="default: the model of the run in train.work_dir")
    add_choice_arguments(weights)
    weights.add_argument("--untrained", action="store_true", help="evaluate model.name_or_path as it is")


def run(arguments: argparse.Namespace) -> None:
    trainer = trainer_from(arguments, trains=False)

    from framework.core.log import metrics_as_json
    from framework.core.runtime.distributed import is_main
    from framework.trainers.export_split import require_held_out

    trainer.evaluator.require_sets()
    for data in trainer.data.val.values():
        say(data.summary())
    trainer.evaluator.check_sets()
    checkpoint = trainer.checkpointer.open(arguments.checkpoint)
    export = None
    if checkpoint is None and not arguments.untrained:
        checkpoint, export = _model_of_run(trainer, arguments)
    if export is not None:
        require_held_out(trainer, export)
        arguments.overrides = [*arguments.overrides, *_as_model(export, trainer)]
        del trainer  # Its weights go before the export's load.
        gc.collect()
        trainer = trainer_from(arguments, trains=False)
        say(f"evaluating {export}")
    elif checkpoint is None:
        require_held_out(trainer, Path(trainer.cfg.model.name_or_path).expanduser())
        say(f"evaluating {trainer.cfg.model.name_or_path} as it is")
        if getattr(trainer.objective.source, "has_new_head", False):
            warn("this model has no head that scores yet, so these are the results of a random one.")
        if trainer.objective.reference and trainer.cfg.ref_model is None:
            warn("this model is its own reference, so every reward is 0. To compare it with another, set ref_model.")
    results = trainer.evaluate(checkpoint)
    if is_main():
        print(metrics_as_json(results))


def _model_of_run(
    trainer: "EpochBasedTrainer", arguments: argparse.Namespace
) -> tuple["Checkpoint | None", Path | None]:
    """Return the checkpoint of the run's chosen model or else its export, or neither if there is no such run."""
    from framework.checkpoint import Checkpoint
    from framework.run.choice import choose

    folder = trainer.folder
    latest = folder.latest_checkpoint()
    run = latest.state if latest else folder.identity_of_outputs()
    if run is None:
        if arguments.which:
            raise UserError(f"--{arguments.which}: '{folder.path}' holds no trained model. Check train.work_dir.")
        return None, None
    is_known = "model.name_or_path" in run["contents"]
    if is_known and not trainer.checkpointer.started_from_this_model(Checkpoint(folder.path, run)):
        if arguments.which:
            raise UserError(f"--{arguments.which}: the run in '{folder.path}' started from another model. Name that.")
        say(f"the run in {trainer.work_dir} started from another model, so its checkpoints are not used.")
        return None, None
    choice = choose(folder.path, arguments.which)
    if choice.checkpoint or choice.export:
        say(choice.sentence)
    elif latest is None:
        raise UserError(f"'{folder.path}' no longer holds its last model. Name one with model.name_or_path.")
    if choice.checkpoint and choice.which == "best":
        return trainer.checkpointer.open(choice.checkpoint), None
    return (None, choice.export) if choice.export and not choice.checkpoint else (latest, None)


def _as_model(export: Path, trainer: "EpochBasedTrainer") -> list[str]:
    """Return the overrides that put a run's export in place of the model that it started from."""
    started_from = trainer.cfg.to_dict()["model"]
    # An export holds what these keys have done to the model. That of an adapter names its base's quantization.
    done = "lora", "new_tokens", "quantization", "freeze", "revision"
    values: dict[str, object] = {f"model.{key}": None for key in done if started_from.get(key) is not None}
    values["model.name_or_path"] = str(export / "adapter" if (export / "adapter").is_dir() else export)
    if trainer.objective.reference and trainer.cfg.ref_model is None:
        kept = "name_or_path", "revision", "hub", "trust_remote_code", "quantization"
        values["ref_model"] = {key: started_from[key] for key in kept if started_from.get(key) is not None}
    return [f"{key}={json.dumps(value)}" for key, value in values.items()]
