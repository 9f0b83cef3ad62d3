"""`espalier eval`: evaluates a model and prints the metrics as JSON, or compares several models in a table."""

import argparse
import gc
import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from framework.cli.arguments import add_config_arguments, check_files
from framework.cli.choice import add_choice_arguments
from framework.cli.eval_models import evaluating_trainer, open_model, trainer_for_checkpoint, trainer_with_model
from framework.cli.eval_table import comparison_table
from framework.core import UserError, printable, say, warn
from framework.core.files import write_json_file, write_text, writing

if TYPE_CHECKING:
    from framework.checkpoint import Checkpoint
    from framework.trainers import EpochBasedTrainer

BASE = "base"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--checkpoint", metavar="FOLDER", help="default: the model of the run in train.work_dir")
    add_choice_arguments(weights)
    weights.add_argument("--untrained", action="store_true", help="evaluate model.name_or_path as it is")
    parser.add_argument(
        "--models",
        nargs="+",
        action="extend",
        metavar="MODEL",
        help=f"compare these work folders, checkpoints, exports or hub ids. '{BASE}' is the config's own model",
    )
    parser.add_argument("--split", choices=["val", "train"], default="val", help="the rows to evaluate (default val)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="a new file for the results")
    parser.add_argument("--rows", type=Path, metavar="FILE", help="a new file for each row's loss, the highest first")


def run(arguments: argparse.Namespace) -> None:
    check_files(arguments.json, output_flag="--json")
    check_files(arguments.rows, output_flag="--rows")
    names = _take_model_names(arguments)
    trainer = evaluating_trainer(arguments)
    trainer.evaluator.require_sets()
    for data in trainer.evaluator.sets.values():
        say(data.summary())
    trainer.evaluator.check_sets()
    if arguments.rows:
        from framework.trainers.row_results import require_row_results

        require_row_results(trainer.evaluator)
    if names:
        _compare(arguments, trainer, names)
        return

    from framework.core.log import metrics_as_json
    from framework.trainers.row_results import row_lines

    checkpoint = trainer.checkpointer.open(arguments.checkpoint)
    export = None
    if checkpoint is None and not arguments.untrained:
        checkpoint, export = _model_of_run(trainer, arguments)
    if export is not None:
        trainer = trainer_with_model(arguments, trainer, str(export))
        gc.collect()  # The first model's weights go before the export's load.
    elif checkpoint is None:
        _introduce_untrained(trainer)
    else:
        trainer = trainer_for_checkpoint(arguments, trainer, checkpoint)
    trainer.evaluator.keeps_outputs = arguments.rows is not None
    results = metrics_as_json(trainer.evaluate(checkpoint))
    _deliver(arguments, results, json.loads(results), list(row_lines(trainer.evaluator, None)))


def _take_model_names(arguments: argparse.Namespace) -> list[str]:
    """Return the models to compare. Overrides that were typed after them go back to the others."""
    words = arguments.models or []
    names = [word for word in words if "=" not in word or Path(word).expanduser().exists()]
    arguments.overrides = [*arguments.overrides, *(word for word in words if word not in names)]
    if names and arguments.checkpoint:
        raise UserError("--checkpoint: name it among --models.")
    return list(dict.fromkeys([BASE, *names] if names and arguments.untrained else names))


def _introduce_untrained(trainer: "EpochBasedTrainer") -> None:
    from framework.trainers.export_split import require_held_out

    require_held_out(trainer, Path(trainer.cfg.model.name_or_path).expanduser())
    say(f"evaluating {trainer.cfg.model.name_or_path} as it is")
    if getattr(trainer.objective.source, "has_new_head", False):
        warn("this model has no head that scores yet, so these are the results of a random one.")
    if trainer.objective.reference and trainer.cfg.ref_model is None:
        warn("this model is its own reference, so every reward is 0. To compare it with another, set ref_model.")


def _compare(arguments: argparse.Namespace, own: "EpochBasedTrainer", names: list[str]) -> None:
    """Evaluate the models one after another. `own` loads no weights, and all are checked before the first does."""
    from framework.hooks.watched import describe_result
    from framework.trainers.comparison import Comparison, measure
    from framework.trainers.row_results import row_lines

    waiting: dict[str, tuple[EpochBasedTrainer, Checkpoint | None]] = {}
    for name in names:
        if name == BASE and not Path(BASE).exists():
            waiting[name] = evaluating_trainer(arguments), None
            _introduce_untrained(own)
        else:
            waiting[name] = open_model(arguments, own, name)
            waiting[name][0].evaluator.check_sets()
    measured = []
    lines: list[str] = []
    for name in names:
        trainer, checkpoint = waiting.pop(name)
        gc.collect()  # The last model's weights go before these load.
        trainer.evaluator.keeps_outputs = True
        measured.append(measure(name, trainer.evaluate(checkpoint), trainer.evaluator))
        if arguments.rows:
            lines += row_lines(trainer.evaluator, name)
    comparison = Comparison(measured, {key: describe_result(own, key).direction for key in measured[0].estimates})
    table = comparison_table(comparison, [key for key in comparison.keys if not own.display.is_detail(key)])
    _deliver(arguments, printable(table), comparison.to_dict(), lines)


def _deliver(arguments: argparse.Namespace, text: str, results: object, row_lines: list[str]) -> None:
    from framework.core.runtime.distributed import is_main

    if not is_main():
        return
    print(text)
    if arguments.json:
        with writing(arguments.json, "Name another file."):
            write_json_file(arguments.json, results)
    if arguments.rows:
        with writing(arguments.rows, "Name another file."):
            write_text(arguments.rows, row_lines)
        say(f"each row's results are in {shlex.quote(str(arguments.rows))}")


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
