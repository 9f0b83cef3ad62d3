"""The base class of hooks, with ModelScope's stages and priorities."""

from enum import IntEnum
from typing import Any

from framework.core import Registry, suggest
from framework.hooks.trainer_protocol import Trainer

HOOKS = Registry("HOOKS")


class Priority(IntEnum):
    """Hooks with lower numbers run first, and those with equal ones in the order of their registration."""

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
    """Return the number for a priority that is given as a number or a name."""
    if isinstance(priority, str):
        if priority.upper() not in Priority.__members__:
            raise ValueError(f"'{priority}' is not a priority. {suggest(priority, Priority.__members__)}")
        return Priority[priority.upper()]
    if not 0 <= priority <= 100:
        raise ValueError(f"a priority lies between 0 and 100, got {priority}.")
    return priority


class Hook:
    """Watches or steers a run. Override the stages that you need. Each takes the trainer and returns nothing.

    `before_epoch`, `after_epoch`, `before_iter` and `after_iter` are called in both training and evaluation, unless
    the more specific stage is overridden. `trainer.iter`, `trainer.epoch` and `trainer.inner_iter` count from 0, and
    advance only after the `after_` stages. A hook runs on every rank.

    Attributes:
        follows_scores: Whether its state holds results of evaluations, and so is dropped once they mean another thing.
        acted_at: For a hook that must act on a run's last step, the latest step on which it did. Otherwise None.
    """

    PRIORITY: int | str = Priority.NORMAL
    follows_scores = False
    acted_at: int | None = None

    def after_init(self, trainer: Trainer) -> None: ...

    def before_run(self, trainer: Trainer) -> None: ...

    def after_run(self, trainer: Trainer) -> None: ...

    def before_val(self, trainer: Trainer) -> None: ...

    def after_val(self, trainer: Trainer) -> None: ...

    def before_epoch(self, trainer: Trainer) -> None: ...

    def after_epoch(self, trainer: Trainer) -> None: ...

    def before_iter(self, trainer: Trainer) -> None: ...

    def after_iter(self, trainer: Trainer) -> None: ...

    def before_train_epoch(self, trainer: Trainer) -> None:
        self.before_epoch(trainer)

    def after_train_epoch(self, trainer: Trainer) -> None:
        self.after_epoch(trainer)

    def before_val_epoch(self, trainer: Trainer) -> None:
        self.before_epoch(trainer)

    def after_val_epoch(self, trainer: Trainer) -> None:
        self.after_epoch(trainer)

    def before_train_iter(self, trainer: Trainer) -> None:
        self.before_iter(trainer)

    def after_train_iter(self, trainer: Trainer) -> None:
        self.after_iter(trainer)

    def before_val_iter(self, trainer: Trainer) -> None:
        self.before_iter(trainer)

    def after_val_iter(self, trainer: Trainer) -> None:
        self.after_iter(trainer)

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON values to keep in each checkpoint."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. This is called before `before_run` when a run resumes."""

    def every_n_iters(self, trainer: Trainer, n: int) -> bool:
        return n > 0 and (trainer.iter + 1) % n == 0

    def every_n_inner_iters(self, trainer: Trainer, n: int) -> bool:
        return n > 0 and (trainer.inner_iter + 1) % n == 0

    def every_n_epochs(self, trainer: Trainer, n: int) -> bool:
        return n > 0 and (trainer.epoch + 1) % n == 0

    def end_of_epoch(self, trainer: Trainer) -> bool:
        return trainer.inner_iter + 1 == trainer.iters_per_epoch

    def is_last_iter(self, trainer: Trainer) -> bool:
        return trainer.step == trainer.max_iters

    def is_last_epoch(self, trainer: Trainer) -> bool:
        return trainer.epoch + 1 == trainer.max_epochs
