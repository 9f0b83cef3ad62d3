from typing import Any

from framework.core.console import say
from framework.hooks.base import PeriodicHook, Priority


class EvaluationHook(PeriodicHook):
    PRIORITY = Priority.ABOVE_NORMAL

    def after_train_iter(self, trainer: Any) -> None:
        if self.is_due(trainer):
            figures = trainer.evaluate()
            trainer.log.write("eval", step=trainer.step, epoch=trainer.epoch + 1, **figures)
            shown = {name: value for name, value in figures.items() if isinstance(value, int | float)}
            say(f"eval at step {trainer.step}: " + "  ".join(f"{name} {value:.4g}" for name, value in shown.items()))
