"""The hook that sums up a finished run."""

import shlex
from pathlib import Path

from framework.core.console import say
from framework.core.log import before_and_after, format_metric, read_log
from framework.hooks.base import Hook, Priority
from framework.hooks.trainer_protocol import Trainer


class SummaryHook(Hook):
    """Prints the metrics before and after training, where the model is, and which commands to try next."""

    PRIORITY = Priority.LOWEST

    def after_run(self, trainer: Trainer) -> None:
        if not trainer.is_main:
            return
        rows = [
            (name, format_metric(before), format_metric(after))
            for name, (before, after) in before_and_after(read_log(trainer.log.path)).items()
            if not trainer.display.is_detail(name)
        ]
        if rows:
            rows.insert(0, ("validation" if trainer.data.val else "", "before", "after"))
        width = max((len(row[0]) for row in rows), default=0)
        say(f"\ntrained for {trainer.step:,} {'step' if trainer.step == 1 else 'steps'}", style="bold")
        for name, before_text, after_text in rows:
            say(f"  {name:<{width}}  {before_text:>10}  {after_text:>10}")
        if not trainer.data.val:
            say("  To measure it on rows that it has not seen, set dataset.val_ratio=0.1 in a new run.")
        is_exported = trainer.cfg.train.export.enabled
        say(
            f"the model is in {trainer.folder.output}"
            if is_exported
            else "train.export is off, so no model was written"
        )
        if trainer.folder.output_best.is_dir() and any(read_log(trainer.log.path, mode="best")):
            say(f"the best one is in {trainer.folder.output_best}")
        say("next:")
        rows_argument = " --input FILE" if trainer.source.task in ("reward", "text-ranking") else ""
        if is_exported:
            say(f"  espalier infer {_shell_argument(trainer.folder.output)}{rows_argument}")
        else:
            say(f"  espalier export {_shell_argument(trainer.folder.path)}")
        say(f"  espalier report {_shell_argument(trainer.folder.path)}")


def _shell_argument(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
