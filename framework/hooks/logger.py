"""The hooks that report on training steps: to `log.jsonl` and to the terminal."""

from framework.core.progress import ProgressBar
from framework.hooks.base import Hook, PeriodicHook, Priority
from framework.hooks.trainer_protocol import Trainer


class LogHook(PeriodicHook):
    """Logs the metrics of the step itself, not their average since the last line."""

    PRIORITY = Priority.HIGH
    acted_at = 0

    def after_train_iter(self, trainer: Trainer) -> None:
        if self.is_due(trainer):
            self.acted_at = trainer.step
            trainer.log.write("train", step=trainer.step, epoch=trainer.epoch + 1, **trainer.train_outputs)


class ProgressHook(Hook):
    """Shows the progress bar, with the objective's main metrics."""

    PRIORITY = Priority.HIGH

    def before_run(self, trainer: Trainer) -> None:
        self.bar = trainer.cleanup.enter_context(ProgressBar("train", trainer.max_iters, trainer.step))

    def after_train_iter(self, trainer: Trainer) -> None:
        shown = [name for name in trainer.display.progress_metrics if name in trainer.train_outputs]
        self.bar.advance(note="  ".join(f"{name} {trainer.train_outputs[name]:.4f}" for name in shown))
