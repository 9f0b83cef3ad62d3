"""The flat prefix tree: sequences laid end to end, with every shared beginning stored once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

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


class TokenTree:
    """`tokens` and `positions` are the flat row. `paths[i][j]` is where token `j` of sequence `i` lies in it."""

    def __init__(self, sequences: Sequence[Tokens], device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self.segments: list[Segment] = []
        self.paths = [np.empty(0, np.int64)] * len(sequences)
        tokens, positions = [], []
        previous, path, size = np.empty(0, np.int32), np.empty(0, np.int64), 0
        # In sorted order, no earlier sequence shares more with this one than the one just before it.
        for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
            sequence = sequences[index]
            shared = common_prefix(previous, sequence)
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
        return torch.from_numpy(np.concatenate([segment.path for segment in self.segments])).to(self.device)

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
        queries, keys = torch.from_numpy(ends).to(self.device)
        return queries, keys
