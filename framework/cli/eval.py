"""`espalier eval`: evaluates a checkpoint or the untrained model, and prints the metrics as JSON."""

import argparse

from framework.cli.arguments import add_config_arguments, trainer_from
from framework.core import say, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--checkpoint", metavar="FOLDER", help="default: the newest one in train.work_dir")
    weights.add_argument("--untrained", action="store_true", help="evaluate model.name_or_path as it is")


def run(arguments: argparse.Namespace) -> None:
    trainer = trainer_from(arguments, trains=False)

    from framework.core.log import metrics_as_json
    from framework.core.runtime.distributed import is_main

    trainer.evaluator.require_sets()
    for data in trainer.data.val.values():
        say(data.summary())
    trainer.evaluator.check_sets()
    checkpoint = arguments.checkpoint
    if checkpoint is None and not arguments.untrained and (latest := trainer.folder.latest_checkpoint()):
        if trainer.checkpointer.started_from_this_model(latest):
            checkpoint = latest
        else:
            say(f"the run in {trainer.work_dir} started from another model, so its checkpoints are not used.")
    if checkpoint is None:
        say(f"evaluating {trainer.cfg.model.name_or_path} as it is")
        if getattr(trainer.objective.source, "has_new_head", False):
            warn("this model has no head that scores yet, so these are the results of a random one.")
        if trainer.objective.reference and trainer.cfg.ref_model is None:
            warn("this model is its own reference, so every reward is 0. To compare it with another, set ref_model.")
    results = trainer.evaluate(checkpoint)
    if is_main():
        print(metrics_as_json(results))
