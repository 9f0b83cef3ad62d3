"""The hook that evaluates during training."""

from framework.core.console import say
from framework.core.log import format_metric
from framework.hooks.base import PeriodicHook, Priority
from framework.hooks.trainer_protocol import Trainer


class EvaluationHook(PeriodicHook):
    """Evaluates periodically, and before the first step as `evaluation.at_start` says."""

    PRIORITY = Priority.ABOVE_NORMAL
    acted_at = 0

    def __init__(self, by_epoch: bool, interval: int, at_start: bool | str = False) -> None:
        super().__init__(by_epoch, interval)
        self.at_start = at_start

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
        shown = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        parts = [
            f"{name} {format_metric(value)}" for name, value in shown.items() if not trainer.display.is_detail(name)
        ]
        say(f"eval at step {trainer.step}: {'  '.join(parts)}")
