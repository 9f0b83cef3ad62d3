"""The hook that writes TensorBoard's event files."""

from collections.abc import Callable
from typing import Any

from framework.core import warn
from framework.core.log import CURVES, metrics_of, read_log
from framework.hooks.base import Hook, Priority
from framework.hooks.trainer_protocol import Trainer

_SUFFIX = ".espalier"


class TensorboardHook(Hook):
    """Copies each new line of the log to `tensorboard/` in the work folder. A failure there never ends the run."""

    PRIORITY = Priority.VERY_LOW

    def before_run(self, trainer: Trainer) -> None:
        self.writer: Any = None
        self.offset = trainer.log.size if trainer.step else 0
        if trainer.is_main and trainer.step < trainer.max_iters:
            self._guarded(self._open, trainer)

    def after_train_iter(self, trainer: Trainer) -> None:
        if self.writer is not None:
            self._guarded(self._copy, trainer)

    def _open(self, trainer: Trainer) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = trainer.folder.path / "tensorboard"
        if trainer.step == 0:
            for stale in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
                stale.unlink()
        # TensorBoard then hides what a killed run wrote after its last checkpoint.
        self.writer = SummaryWriter(
            folder, purge_step=trainer.step + 1 if trainer.step else None, filename_suffix=_SUFFIX
        )
        trainer.cleanup.callback(self._guarded, self._close, trainer)

    def _close(self, trainer: Trainer) -> None:
        if self.writer is not None:
            self.writer.close()

    def _copy(self, trainer: Trainer) -> None:
        for line in read_log(trainer.log.path, self.offset):
            if line["mode"] in CURVES:
                for name, value in metrics_of(line).items():
                    self.writer.add_scalar(f"{CURVES[line['mode']]}/{name}", value, line["step"])
        self.offset = trainer.log.size
        self.writer.flush()

    def _guarded(self, action: Callable[[Trainer], None], trainer: Trainer) -> None:
        try:
            action(trainer)
        except OSError as error:
            warn(f"cannot write TensorBoard's files ({error}), so its curves end here. The log goes on.")
            self.writer = None
