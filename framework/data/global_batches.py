"""Decides which examples make up each step. That depends on the seed and the epoch alone."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from framework.data.example import Example


class GlobalBatches:
    """Yields global batches. It keeps no state between steps, so a resumed run can start at any step.

    Args:
        examples: The data set.
        batch_size: The number of examples in a global batch. An epoch's last batch may have fewer.
        shuffle: Whether each epoch has a random order.
        seed: The seed of that order.
        steps_per_epoch: An upper limit on the steps of an epoch.
        redraw: Takes an epoch and returns its examples, where they differ from one epoch to the next. It must return
            as many as `examples` has.
        weights: How many times each example is seen in an epoch, of shape [examples]. A fraction selects that share
            of the examples with that weight, and they take turns from one epoch to the next.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        steps_per_epoch: int | None = None,
        redraw: Callable[[int], Sequence[Example]] | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        self.examples = examples
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.redraw = redraw
        self.weights = weights
        self.rows_per_epoch = len(self._epoch_indices(0))
        available = math.ceil(self.rows_per_epoch / batch_size)
        self.steps_per_epoch = min(available, steps_per_epoch or available)

    def order(self, epoch: int) -> np.ndarray:
        """Return the indices of the epoch's examples, in the order in which its steps take them."""
        indices = self._epoch_indices(epoch)
        # Unlike the newer generators, RandomState gives the same stream in every release of NumPy.
        return np.random.RandomState([self.seed, epoch]).permutation(indices) if self.shuffle else indices

    def batches(self, start: int = 0, stop: int | None = None) -> Iterator[list[Example]]:
        """Yield the global batch of each step in `range(start, stop)`. By default that is the first epoch."""
        if stop is None:
            stop = self.steps_per_epoch
        for step in range(start, stop):
            epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
            if step_in_epoch == 0 or step == start:
                examples = self.redraw(epoch) if self.redraw else self.examples
                order = self.order(epoch)
            first = step_in_epoch * self.batch_size
            yield [examples[index] for index in order[first : first + self.batch_size].tolist()]

    def _epoch_indices(self, epoch: int) -> np.ndarray:
        """Return the sorted indices of the epoch's examples, each as often as it is seen."""
        if self.weights is None or (self.weights == 1).all():
            return np.arange(len(self.examples))
        parts = []
        for weight in np.unique(self.weights):
            members = np.random.RandomState(self.seed).permutation(np.flatnonzero(self.weights == weight))
            count = max(1, round(weight * len(members)))
            parts.append(members[np.arange(epoch * count, (epoch + 1) * count) % len(members)])
        return np.sort(np.concatenate(parts))
