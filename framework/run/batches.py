"""A run's global batches, which can go on from a checkpoint's place in the data under other settings or rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from framework.config.optimizing import steps_in
from framework.config.schema import Train
from framework.core import UserError
from framework.data import Example, GlobalBatches, Rows

PLACE_FILE = "rows.safetensors"


@dataclass(frozen=True)
class Place:
    """How far a run has come in its data.

    Attributes:
        epoch: The epoch of the next step, counted from 0.
        contents: The hashes of the rows that this epoch has trained on so far.
        held_out: The hashes of the prompts that `dataset.val_ratio` has held out.
    """

    epoch: int
    contents: np.ndarray
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    @staticmethod
    def of(rows: Rows, epoch: int, done: np.ndarray) -> "Place":
        """Return the place at which `epoch` has trained on the `rows` with the indices `done`."""
        return Place(epoch, rows.column("content")[done])

    def save(self, folder: Path) -> None:
        arrays = {"epoch": np.array([self.epoch], np.int64), "contents": self.contents, "held_out": self.held_out}
        try:
            save_file(arrays, folder / PLACE_FILE)
        except SafetensorError as error:  # Only an OSError reaches the other ranks.
            raise OSError(str(error)) from None

    @staticmethod
    def load(folder: Path) -> "Place":
        try:
            arrays = load_file(folder / PLACE_FILE)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{folder} was removed while it was read ({error}). Take the run's newest one.") from None
        return Place(int(arrays["epoch"][0]), arrays["contents"], arrays["held_out"])


class RunBatches(GlobalBatches):
    """The batches that `train` describes. After `go_on`, the epoch under way has only the rows that are left of it.

    Attributes:
        shift: What to add to a step, so that dividing by `steps_per_epoch` gives its epoch.
        is_continued: Whether `go_on` has been called.
    """

    def __init__(self, train: Train, rows: Rows, redraw: Callable[[int], Sequence[Example]] | None = None) -> None:
        loader = train.dataloader
        weights = rows.column("weight")
        super().__init__(
            rows, loader.global_batch_size, loader.shuffle, train.seed, train.train_iters_per_epoch, redraw, weights
        )
        self.train = train
        self.rows = rows
        self.begin_anew()

    def begin_anew(self) -> None:
        """Undo `go_on`."""
        self.shift = 0
        self.is_continued = False
        self._rest_steps = range(0)
        self._done = self._rest = np.zeros(0, np.int64)

    @property
    def last_step(self) -> int:
        """The number of steps after which the run ends."""
        limits = [self.train.max_iters]
        if self.train.max_epochs is not None:
            limits.append(steps_in(self.train.max_epochs, self.steps_per_epoch) - self.shift)
        return min(limit for limit in limits if limit is not None)

    def locate(self, step: int) -> tuple[int, int]:
        """Return the epoch of `step` and its number within that epoch, all counted from 0."""
        return divmod(max(0, step + self.shift), self.steps_per_epoch)

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[list[Example]]:
        stop = self.steps_per_epoch if stop is None else stop
        rest = self._rest_steps
        yield from super().batches(start, min(stop, rest.start))  # Only estimates ask for the other run's steps.
        if steps := range(max(start, rest.start), min(stop, rest.stop)):
            examples = self.redraw(self.locate(rest.start)[0]) if self.redraw else self.examples
            for step in steps:
                first = (step - rest.start) * self.batch_size
                yield [examples[index] for index in self._rest[first : first + self.batch_size].tolist()]
        yield from super().batches(max(start, rest.stop) + self.shift, stop + self.shift)

    def place_after(self, steps: int) -> Place:
        """Return the place in the data after this many steps."""
        epoch, step_in_epoch = self.locate(steps)
        if steps in self._rest_steps:
            done = np.concatenate([self._done, self._rest[: (steps - self._rest_steps.start) * self.batch_size]])
        else:
            done = self.order(epoch)[: step_in_epoch * self.batch_size]
        return Place.of(self.rows, epoch, done)

    def go_on(self, step: int, place: Place) -> None:
        """Begin `step` at another run's `place`, so that its epoch neither repeats a row nor leaves one out.

        A row is known by its content, so one that was edited is a new row.
        """
        contents = self.rows.column("content")
        order = self.order(place.epoch)[: self.steps_per_epoch * self.batch_size]
        is_done = _is_among(contents[order], place.contents)
        self._done = order[is_done]
        self._rest = order[~is_done]
        self._rest_steps = range(step, step + math.ceil(len(self._rest) / self.batch_size))
        self.shift = (place.epoch + 1) * self.steps_per_epoch - self._rest_steps.stop
        self.is_continued = True


def _is_among(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Mark the earliest occurrences of each value, as many as `others` has of it."""
    ranking = np.argsort(values, kind="stable")
    ranked = values[ranking]
    occurrence = np.arange(len(ranked)) - np.searchsorted(ranked, ranked)
    others = np.sort(others)
    is_among = np.zeros(len(values), bool)
    is_among[ranking] = occurrence < np.searchsorted(others, ranked, "right") - np.searchsorted(others, ranked)
    return is_among
