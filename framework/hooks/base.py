"""Hooks have ModelScope's stages and priorities."""

from enum import IntEnum
from typing import Any

from framework.core.errors import suggest
from framework.core.registry import Registry

HOOKS = Registry("HOOKS")


class Priority(IntEnum):
    """Lower numbers run first; equal ones in the order of their registration."""

    HIGHEST = 0
    VERY_HIGH = 10
    HIGH = 30
    ABOVE_NORMAL = 40
    NORMAL = 50
    BELOW_NORMAL = 60
    LOW = 70
    VERY_LOW = 90
    LOWEST = 100


def priority_value(priority: int | str) -> int:
    if isinstance(priority, str):
        if priority.upper() not in Priority.__members__:
            raise ValueError(f"'{priority}' is not a priority. {suggest(priority, Priority.__members__)}")
        return Priority[priority.upper()]
    if not 0 <= priority <= 100:
        raise ValueError(f"a priority lies between 0 and 100, got {priority}.")
    return priority


class Hook:
    """Override the stages you need. `trainer.iter`, `.epoch` and `.inner_iter` count from 0, and move after them."""

    PRIORITY: int | str = Priority.NORMAL

    def after_init(self, trainer: Any) -> None: ...

    def before_run(self, trainer: Any) -> None: ...

    def after_run(self, trainer: Any) -> None: ...

    def before_val(self, trainer: Any) -> None: ...

    def after_val(self, trainer: Any) -> None: ...

    def before_epoch(self, trainer: Any) -> None: ...

    def after_epoch(self, trainer: Any) -> None: ...

    def before_iter(self, trainer: Any) -> None: ...

    def after_iter(self, trainer: Any) -> None: ...

    def before_train_epoch(self, trainer: Any) -> None:
        self.before_epoch(trainer)

    def after_train_epoch(self, trainer: Any) -> None:
        self.after_epoch(trainer)

    def before_val_epoch(self, trainer: Any) -> None:
        self.before_epoch(trainer)

    def after_val_epoch(self, trainer: Any) -> None:
        self.after_epoch(trainer)

    def before_train_iter(self, trainer: Any) -> None:
        self.before_iter(trainer)

    def after_train_iter(self, trainer: Any) -> None:
        self.after_iter(trainer)

    def before_val_iter(self, trainer: Any) -> None:
        self.before_iter(trainer)

    def after_val_iter(self, trainer: Any) -> None:
        self.after_iter(trainer)

    def state_dict(self) -> dict[str, Any]:
        """JSON values to keep in each checkpoint."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Called before `before_run` when the run resumes."""

    def every_n_iters(self, trainer: Any, n: int) -> bool:
        return n > 0 and (trainer.iter + 1) % n == 0

    def every_n_inner_iters(self, trainer: Any, n: int) -> bool:
        return n > 0 and (trainer.inner_iter + 1) % n == 0

    def every_n_epochs(self, trainer: Any, n: int) -> bool:
        return n > 0 and (trainer.epoch + 1) % n == 0

    def end_of_epoch(self, trainer: Any) -> bool:
        return trainer.inner_iter + 1 == trainer.iters_per_epoch

    def is_last_iter(self, trainer: Any) -> bool:
        return trainer.step == trainer.max_iters

    def is_last_epoch(self, trainer: Any) -> bool:
        return trainer.epoch + 1 == trainer.max_epochs


class PeriodicHook(Hook):
    """Acts every `interval` epochs or steps, and after the run's last step."""

    def __init__(self, by_epoch: bool, interval: int) -> None:
        self.by_epoch, self.interval = by_epoch, interval

    def is_due(self, trainer: Any) -> bool:
        """Whether the step just taken is one to act after."""
        period = self.interval * (trainer.iters_per_epoch if self.by_epoch else 1)
        return trainer.step % period == 0 or self.is_last_iter(trainer)
