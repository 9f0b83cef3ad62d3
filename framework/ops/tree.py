"""The token tree: sequences laid end to end in one flat row, with every shared prefix stored once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
T = TypeVar("T")


def content_bytes(keys: Tokens) -> bytes:
    """Return the content keys of a sequence's tokens as bytes. Checkpoints and caches hold hashes of these."""
    return keys.astype("<i4", copy=False).tobytes()


def common_prefix(first: Tokens, second: Tokens) -> int:
    """Return the number of tokens with which both sequences begin."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclass(frozen=True)
class Segment:
    """The tokens `start:end` of the flat row, which one sequence adds to those before it.

    Attributes:
        path: The indices of the whole sequence in the flat row: its shared prefix, and then `start:end`.
    """

    start: int
    end: int
    path: NDArray[np.int64]

    def __len__(self) -> int:
        return self.end - self.start


class TokenTree:
    """Sequences merged into one flat row, in which a prefix that several of them share is stored once.

    Args:
        sequences: The token ids of each sequence.
        device: The device on which attention will need its indices.
        causal: Whether a token depends only on the tokens before it. If not, nothing can be shared.
        content_keys: What each token of each sequence stands for, by which prefixes are compared. The default is
            the ids.

    Attributes:
        tokens: The flat row's token ids, of shape (tokens,).
        positions: Each token's position in its own sequence, of shape (tokens,).
        paths: `paths[i][j]` is the index in the flat row of token `j` of sequence `i`.
        segments: The parts of the flat row, in order. A sequence that adds no token has none.
    """

    def __init__(
        self,
        sequences: Sequence[Tokens],
        device: torch.device | str = "cpu",
        causal: bool = True,
        content_keys: Sequence[Tokens] | None = None,
    ) -> None:
        self.device = torch.device(device)
        self.causal = causal
        keys = sequences if content_keys is None else content_keys
        self.segments: list[Segment] = []
        self.paths = [np.empty(0, np.int64)] * len(sequences)
        self._derived: dict[Hashable, Any] = {}
        tokens = []
        previous = np.empty(0, np.int32)
        path = np.empty(0, np.int64)
        size = 0
        # In sorted order, no earlier sequence shares more with this one than the one just before it.
        order: list[Any] = [content_bytes(one) if causal else len(one) for one in keys]
        for index in sorted(range(len(sequences)), key=order.__getitem__):
            sequence = sequences[index]
            shared = common_prefix(previous, keys[index]) if causal else 0
            end = size + len(sequence) - shared
            self.paths[index] = path = np.concatenate([path[:shared], np.arange(size, end)])
            if end > size:
                self.segments.append(Segment(size, end, path))
                tokens.append(sequence[shared:])
            previous = keys[index]
            size = end
        self.tokens = np.concatenate(tokens)
        self.positions = np.concatenate([np.arange(len(one.path) - len(one), len(one.path)) for one in self.segments])

    def __len__(self) -> int:
        return len(self.tokens)

    def derived(self, build: Callable[..., T], *arguments: Hashable) -> T:
        """Return `build(self, *arguments)`, computed once, so that all layers share a kernel's indices and masks."""
        key = build, *arguments
        if key not in self._derived:
            with torch.inference_mode(False):
                self._derived[key] = build(self, *arguments)
        return self._derived[key]

    def viewer_ranges(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return, for each token, the first token that attends to it, and the one after the last that does.

        The tokens that attend to it are consecutive, since sequences that begin alike are neighbours.
        """
        first = np.arange(len(self))
        end = np.empty(len(self), np.int64)
        for segment in self.segments:
            end[segment.path] = segment.end
            if not self.causal:
                first[segment.path] = segment.start
        return first, end
