"""The hook that saves checkpoints."""

from framework.hooks.base import PeriodicHook, Priority
from framework.hooks.trainer_protocol import Trainer


class CheckpointHook(PeriodicHook):
    """Saves after every other hook has run, so that the checkpoint holds their state too."""

    PRIORITY = Priority.LOWEST
    runs_last = True

    def after_train_iter(self, trainer: Trainer) -> None:
        # At the end of an epoch or of the run, it waits for the epoch's hooks.
        if self.is_due(trainer) and not (self.end_of_epoch(trainer) or self.is_last_iter(trainer)):
            trainer.save_checkpoint()

    def after_train_epoch(self, trainer: Trainer) -> None:
        if self.is_due(trainer):
            trainer.save_checkpoint()
