"""The hooks that show a run in the terminal: its progress, and a summary at the end."""

import shlex
from pathlib import Path

from framework.core import say
from framework.core.log import before_and_after, format_metric, read_log
from framework.core.progress import ProgressBar
from framework.hooks.base import Hook, Priority
from framework.hooks.trainer_protocol import Trainer


class ProgressHook(Hook):
    """Shows the progress bar, with the objective's main metrics."""

    PRIORITY = Priority.HIGH

    def before_run(self, trainer: Trainer) -> None:
        self.bar = trainer.cleanup.enter_context(ProgressBar("train", trainer.max_iters, trainer.step))

    def after_train_iter(self, trainer: Trainer) -> None:
        shown = [name for name in trainer.display.progress_metrics if name in trainer.train_outputs]
        self.bar.advance(note="  ".join(f"{name} {trainer.train_outputs[name]:.4f}" for name in shown))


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
        if trainer.cfg.train.export.enabled:
            say(f"the model is in {trainer.folder.output}")
            rows_argument = " --input FILE" if trainer.source.task in ("reward", "text-ranking") else ""
            command = f"infer {_shell_argument(trainer.folder.output)}{rows_argument}"
        else:
            say("train.export is off, so no model was written")
            command = f"export {_shell_argument(trainer.folder.path)}"
        if trainer.folder.output_best.is_dir() and any(read_log(trainer.log.path, mode="best")):
            say(f"the best one is in {trainer.folder.output_best}")
        say(f"next:\n  espalier {command}\n  espalier report {_shell_argument(trainer.folder.path)}")


def _shell_argument(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
