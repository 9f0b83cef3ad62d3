"""The hooks that log, evaluate and save, each every so many steps or epochs."""

from dataclasses import dataclass

from framework.core import say
from framework.core.log import format_metric
from framework.hooks.base import Hook, Priority
from framework.hooks.trainer_protocol import Trainer


@dataclass(eq=False)
class PeriodicHook(Hook):
    """Acts every `interval` epochs or steps, and after the run's last step."""

    by_epoch: bool
    interval: int

    def is_due(self, trainer: Trainer) -> bool:
        """Return whether the hook should act after the step just taken."""
        if self.is_last_iter(trainer):
            return True
        if self.by_epoch:
            return self.end_of_epoch(trainer) and self.every_n_epochs(trainer, self.interval)
        return trainer.step % self.interval == 0


class LogHook(PeriodicHook):
    """Logs the metrics of the step itself, not their average since the last line."""

    PRIORITY = Priority.HIGH
    acted_at = 0

    def after_train_iter(self, trainer: Trainer) -> None:
        if self.is_due(trainer):
            self.acted_at = trainer.step
            trainer.log.write("train", step=trainer.step, epoch=trainer.epoch + 1, **trainer.train_outputs)


@dataclass(eq=False)
class EvaluationHook(PeriodicHook):
    """Evaluates periodically, and before the first step as `evaluation.at_start` says."""

    PRIORITY = Priority.ABOVE_NORMAL
    acted_at = 0
    at_start: bool | str = False

    def before_run(self, trainer: Trainer) -> None:
        if self.at_start == "auto" and trainer.step == 0:
            trainer.log.write("baseline", step=0, epoch=0, **trainer.evaluate_baseline())
        elif self.at_start and trainer.step == 0:
            self._evaluate(trainer, epoch=0)

    def after_train_iter(self, trainer: Trainer) -> None:
        if self.is_due(trainer):
            self.acted_at = trainer.step
            self._evaluate(trainer, trainer.epoch + 1)

    def _evaluate(self, trainer: Trainer, epoch: int) -> None:
        metrics = trainer.metric_values = trainer.evaluate()
        trainer.evaluated_step = trainer.step
        trainer.log.write("eval", step=trainer.step, epoch=epoch, **metrics)
        # The terminal gets what fits a line. The log has the rest.
        parts = [
            f"{name} {format_metric(value)}"
            for name, value in metrics.items()
            if isinstance(value, int | float) and not trainer.display.is_detail(name)
        ]
        say(f"eval at step {trainer.step}: {'  '.join(parts)}")


class SaveBeforeLastEvaluationHook(Hook):
    """Saves the last step before it is evaluated, which may take long or run out of memory."""

    PRIORITY = EvaluationHook.PRIORITY
    acted_at = 0

    def after_train_iter(self, trainer: Trainer) -> None:
        if self.is_last_iter(trainer) and trainer.evaluated_step != trainer.step:
            self.acted_at = trainer.step
            trainer.save_checkpoint()
