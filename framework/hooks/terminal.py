"""The hooks that show a run in the terminal: its progress, and a summary at the end."""

import shlex
from pathlib import Path

from framework.core import say
from framework.core.log import Line, before_and_after, format_metric, read_log
from framework.core.owned import Record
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

    def after_train_iter(self, trainer: Trainer) -> None:
        # The first step's metrics are the untrained model's, so the summary needs them at any logging interval.
        if trainer.step == 1 and trainer.is_main and not any(read_log(trainer.log.path, mode="train")):
            trainer.log.write("first", step=1, **trainer.train_outputs)

    def after_run(self, trainer: Trainer) -> None:
        if not trainer.is_main:
            return
        lines = list(read_log(trainer.log.path))
        rows = [
            (name, format_metric(before), format_metric(after))
            for name, (before, after) in before_and_after(lines).items()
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
        for text in trainer.data.account_after(trainer.step):
            say(text)
        model = None
        if trainer.cfg.train.export.enabled:
            model = trainer.folder.output
            say(f"the model is in {model}")
        else:
            say("train.export is off, so no model was written")
        if best := [line for line in lines if line["mode"] == "best"]:
            model = _describe_best(best[-1], trainer.folder.output_best) or model
        say("next:\n" + "\n".join(f"  espalier {command}" for command in _next_commands(trainer, model)))


def _describe_best(line: Line, folder: Path) -> Path | None:
    """Print the step and the value of the best evaluation, and return `folder` if that holds its model."""
    is_there = Record.read(folder).about.get("step") == line["step"]
    place = f"the best one is in {folder}" if is_there else f"{folder} no longer holds the best one"
    say(f"{place}: step {line['step']:,}, with {line['metric_key']} {format_metric(line['value'])}")
    return folder if is_there else None


def _next_commands(trainer: Trainer, model: Path | None) -> list[str]:
    report = f"report {_shell_argument(trainer.folder.path)}"
    if model is not None:
        rows_argument = " --input FILE" if trainer.source.task in ("reward", "text-ranking") else ""
        return [f"infer {_shell_argument(model)}{rows_argument}", report]
    if any(trainer.folder.path.glob("checkpoints/step-*")):
        return [f"export {_shell_argument(trainer.folder.path)}", report]
    return [report]


def _shell_argument(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
