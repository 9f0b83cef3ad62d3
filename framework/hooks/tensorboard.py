from typing import Any

from framework.core.console import warn
from framework.core.log import CURVES, metrics_of, read_log
from framework.core.runtime import distributed
from framework.hooks.base import Hook, Priority

_SUFFIX = ".espalier"


class TensorboardHook(Hook):
    """Copies each new line of the log to `tensorboard/` in the work folder. A failure there never ends the run."""

    PRIORITY = Priority.VERY_LOW

    def before_run(self, trainer: Any) -> None:
        self.writer: Any = None
        self.offset = trainer.log.size if trainer.step else 0
        if distributed.is_main() and trainer.step < trainer.max_iters:
            self._guarded(self._open, trainer)

    def after_train_iter(self, trainer: Any) -> None:
        if self.writer is not None:
            self._guarded(self._copy, trainer)

    def _open(self, trainer: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = trainer.folder.path / "tensorboard"
        for stale in [] if trainer.step else folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            stale.unlink()
        # TensorBoard then hides what a killed run wrote after its last checkpoint.
        self.writer = SummaryWriter(
            folder, purge_step=trainer.step + 1 if trainer.step else None, filename_suffix=_SUFFIX
        )
        trainer.cleanup.callback(self._guarded, lambda _: self.writer and self.writer.close(), trainer)

    def _copy(self, trainer: Any) -> None:
        for line in read_log(trainer.log.path, self.offset):
            for name, value in metrics_of(line).items() if line["mode"] in CURVES else ():
                self.writer.add_scalar(f"{CURVES[line['mode']]}/{name}", value, line["step"])
        self.offset = trainer.log.size
        self.writer.flush()

    def _guarded(self, action: Any, trainer: Any) -> None:
        try:
            action(trainer)
        except OSError as error:
            warn(f"cannot write TensorBoard's files ({error}), so its curves end here. The log goes on.")
            self.writer = None
