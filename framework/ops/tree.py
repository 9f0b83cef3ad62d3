"""The flat prefix tree: sequences laid end to end, with every shared beginning stored once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework.core.runtime.device import upload

Tokens = NDArray[np.int32]


def common_prefix(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True)
class Segment:
    """The tokens `start:end` of the flat row: what one sequence adds to those before it."""

    start: int
    end: int
    path: NDArray[np.int64]
    """Where the whole sequence lies in the flat row: its shared beginning, then `start:end`."""


@dataclass(frozen=True)
class Stacks:
    """The segments, stacked by their shape so that one call attends for a whole stack."""

    shapes: list[tuple[int, int, int]]
    """How many segments each stack has, and how many queries and keys each of those."""
    queries: Tensor | None
    """The flat row's tokens in the order of the stacks. None stands for the row's own order."""
    keys: Tensor | None
    inverse: Tensor | None
    """From that order of the queries back to the row's."""


class TokenTree:
    """`tokens` and `positions` are the flat row. `paths[i][j]` is where token `j` of sequence `i` lies in it.

    Where attention is not `causal`, a token depends on those after it too, so nothing is shared.
    """

    def __init__(self, sequences: Sequence[Tokens], device: torch.device | str = "cpu", causal: bool = True) -> None:
        self.device, self.causal = torch.device(device), causal
        self.block_masks: dict[int | None, Any] = {}  # Flex attention's, by window.
        self.segments: list[Segment] = []
        self.paths = [np.empty(0, np.int64)] * len(sequences)
        tokens, positions = [], []
        previous, path, size = np.empty(0, np.int32), np.empty(0, np.int64), 0
        # In sorted order, no earlier sequence shares more with this one than the one just before it.
        keys: list[Any] = [sequence.tobytes() if causal else len(sequence) for sequence in sequences]
        for index in sorted(range(len(sequences)), key=keys.__getitem__):
            sequence = sequences[index]
            shared = common_prefix(previous, sequence) if causal else 0
            end = size + len(sequence) - shared
            self.paths[index] = path = np.concatenate([path[:shared], np.arange(size, end)])
            if end > size:
                self.segments.append(Segment(size, end, path))
                tokens.append(sequence[shared:])
                positions.append(np.arange(shared, len(sequence)))
            previous, size = sequence, end
        self.tokens = np.concatenate(tokens)
        self.positions = np.concatenate(positions)

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def key_index(self) -> Tensor:
        """The paths of all segments, end to end: the keys that each segment's queries attend to."""
        return upload(np.concatenate([segment.path for segment in self.segments]), self.device)

    def along_paths(self, tensor: Tensor) -> Tensor:
        """The rows of `tensor` for the keys of each segment in turn."""
        return tensor if sum(self.key_lengths) == len(self) else tensor.index_select(0, self.key_index)

    @cached_property
    def viewers(self) -> tuple[Tensor, ...]:
        """For each token: the first token that sees it, the one after the last, and its own position.

        Those that see it lie together, since sequences that begin alike are neighbours.
        """
        first, end = np.arange(len(self)), np.empty(len(self), np.int64)
        for segment in self.segments:
            end[segment.path] = segment.end
            if not self.causal:
                first[segment.path] = segment.start
        return upload(np.stack([first, end, self.positions]), self.device).unbind()

    @cached_property
    def stacks(self) -> Stacks:
        by_shape: dict[tuple[int, int], list[Segment]] = {}
        for segment in self.segments:
            by_shape.setdefault((segment.end - segment.start, len(segment.path)), []).append(segment)
        ordered = list(itertools.chain(*by_shape.values()))
        queries = np.concatenate([np.arange(segment.start, segment.end) for segment in ordered])
        orders = queries, np.concatenate([segment.path for segment in ordered]), queries.argsort()
        plain = np.arange(len(self))
        indices = (None if np.array_equal(order, plain) else upload(order, self.device) for order in orders)
        return Stacks([(len(members), *shape) for shape, members in by_shape.items()], *indices)

    @cached_property
    def query_lengths(self) -> list[int]:
        return [segment.end - segment.start for segment in self.segments]

    @cached_property
    def key_lengths(self) -> list[int]:
        return [len(segment.path) for segment in self.segments]

    @cached_property
    def boundaries(self) -> tuple[Tensor, Tensor]:
        """Cumulative query and key lengths with a leading zero, as variable-length kernels take them."""
        ends = np.cumsum([[0, *self.query_lengths], [0, *self.key_lengths]], axis=1, dtype=np.int32)
        queries, keys = upload(ends, self.device)
        return queries, keys
