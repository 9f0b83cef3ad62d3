"""The rows that `--split` names."""

import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from framework.checkpoint import Checkpoint
from framework.core import UserError, say
from framework.data import Rows
from framework.data.audit import refuse_unreadable
from framework.run.held_out import require_record
from framework.trainers import EpochBasedTrainer
from framework.trainers.export_split import require_held_out


class ChosenRows:
    """One of a run's data sets, after the checks that training makes of it.

    Attributes:
        is_validation: Whether it is a validation set.
        fingerprint: A hash of its rows and their numbers.
    """

    def __init__(self, trainer: EpochBasedTrainer, split: str, checkpoint: Checkpoint | None) -> None:
        data = trainer.data
        sets = {"train": data.train} | {f"val.{name}".removesuffix("."): one for name, one in data.val.items()}
        if split == "val" and len(data.val) == 1:
            split = list(sets)[1]
        if split not in sets:
            advice = "" if data.val else " For validation rows, set dataset.val or dataset.val_ratio."
            raise UserError(f"--split: the config has no set '{split}'. It has: {', '.join(sets)}.{advice}")
        self.data = sets[split]
        self.is_validation = split != "train"
        self._is_split = bool(trainer.cfg.dataset.val_ratio)
        if self.is_validation and not data.has_training_set:
            self.data.require_rows()
            refuse_unreadable(self.data)
            say(self.data.summary())
        else:
            data.report()
        trainer.objective.check_training_data()
        if self.is_validation and self._is_split:
            if checkpoint:
                require_record(checkpoint, data)
            else:
                require_held_out(trainer, Path(trainer.cfg.model.name_or_path).expanduser())
        self._numbers = self.data.examples.column("row")
        self.fingerprint = f"{self.data.fingerprint()[:16]}-{zlib.crc32(self._numbers.tobytes()):08x}"

    def problem_of(self, number: int) -> str | None:
        """Say why the set has no row of this number, or return None if it has one."""
        index = int(self._numbers.searchsorted(number))
        if index < len(self._numbers) and self._numbers[index] == number:
            return None
        for dropped in self.data.dropped:
            if dropped.row == number:
                return f"row {number} ({dropped.place}) is left out of {self.data.name}: {dropped.reason}"
        some = ", ".join(map(str, self._numbers[:5])) + (f" ... {self._numbers[-1]}" if len(self._numbers) > 5 else "")
        advice = " With dataset.val_ratio=0, none is held out." if self._is_split else ""
        return f"{self.data.name} has no row {number}. Its rows are {some}.{advice}"

    def numbered(self, numbers: Collection[int]) -> Rows:
        """Return the rows that have these numbers, in the set's order."""
        return self.data.examples.picked(np.flatnonzero(np.isin(self._numbers, list(numbers))))
