from typing import Any

from framework.hooks.base import PeriodicHook, Priority


class CheckpointHook(PeriodicHook):
    """Saves after every other hook has run, so that the checkpoint holds their state too."""

    PRIORITY = Priority.LOWEST

    def after_train_iter(self, trainer: Any) -> None:
        if self.is_due(trainer) and not (self.end_of_epoch(trainer) or self.is_last_iter(trainer)):
            trainer.save_checkpoint()

    def after_train_epoch(self, trainer: Any) -> None:
        if self.is_due(trainer):
            trainer.save_checkpoint()
