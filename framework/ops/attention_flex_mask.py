"""A token tree's mask in the form that flex attention reads, worked out on the host.

torch's `create_block_mask` would test every pair of tokens on the device, in kernels that have to be compiled first.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from framework.core.runtime.device import upload
from framework.ops.tree import TokenTree

# The mask tells the kernel which squares of this many queries and keys it can skip.
BLOCK = 128
# torch compiles other code for a row of one token, of one block, or of under 128 tokens, and its kernel for the last
# has no tiles for many models. A shorter row is padded to this length, so that one graph serves every tree.
MIN_TOKENS = BLOCK + 1
_NO_WINDOW = 2**31 - 1


class BlockLists(NamedTuple):
    """For each row of a square table of blocks, the columns that belong to some set.

    Attributes:
        counts: How many they are, of shape (1, 1, blocks).
        columns: Their numbers, followed by those of the others, of shape (1, 1, blocks, blocks).
    """

    counts: Tensor
    columns: Tensor


class FlexMask(NamedTuple):
    """Says which queries see which keys. All tensors are int32, and the first four have the shape (tokens,).

    Attributes:
        first_viewer: The first token that attends to each token.
        viewers_end: The token after the last one that does.
        positions: Each token's position in its own sequence.
        window: The distance from which a token is no longer seen. As it is data, layers with and without a window
            share their compiled code.
        partly_seen: For each block of queries, the blocks of keys in which it sees some pairs, but not all.
        wholly_seen: For each block of queries, the blocks of keys in which it sees every pair.
        partly_seeing: The transpose of `partly_seen`, which backward reads.
        wholly_seeing: The transpose of `wholly_seen`.
    """

    first_viewer: Tensor
    viewers_end: Tensor
    positions: Tensor
    window: Tensor
    partly_seen: BlockLists
    wholly_seen: BlockLists
    partly_seeing: BlockLists
    wholly_seeing: BlockLists


def flex_mask(tree: TokenTree, window: int | None) -> FlexMask:
    """Return the mask of `tree`, padded to `MIN_TOKENS` with tokens that see only themselves."""
    reach = min(window or _NO_WINDOW, _NO_WINDOW)
    padding = np.arange(len(tree), MIN_TOKENS)
    first, end = tree.viewer_ranges()
    first = np.concatenate([first, padding])
    end = np.concatenate([end, padding + 1])
    positions = np.concatenate([tree.positions, np.zeros_like(padding)])

    wholly = _wholly_seen(first, end, positions, reach)
    partly = _seen(tree, len(wholly), reach) & ~wholly
    return FlexMask(
        first_viewer=upload(first, tree.device, torch.int32),
        viewers_end=upload(end, tree.device, torch.int32),
        positions=upload(positions, tree.device, torch.int32),
        window=upload(np.full(len(positions), reach), tree.device, torch.int32),
        partly_seen=_block_lists(partly, tree.device),
        wholly_seen=_block_lists(wholly, tree.device),
        partly_seeing=_block_lists(partly.T, tree.device),
        wholly_seeing=_block_lists(wholly.T, tree.device),
    )


def _seen(tree: TokenTree, blocks: int, reach: int) -> NDArray[np.bool_]:
    """Return, for each block of queries and each block of keys, whether any of the queries sees any of the keys."""
    seen = np.eye(blocks, dtype=np.bool_)
    for segment in tree.segments:
        length = len(segment.path)
        # A path only runs forwards in the row, so a part of it covers a slice of the blocks that it visits.
        block_of = segment.path // BLOCK
        is_entry = np.diff(block_of, prepend=-1) > 0
        visited = block_of[is_entry]
        visit_of = is_entry.cumsum() - 1
        for block in range(segment.start // BLOCK, (segment.end - 1) // BLOCK + 1):
            first_query = tree.positions[max(segment.start, block * BLOCK)]
            last_query = tree.positions[min(segment.end, (block + 1) * BLOCK) - 1]
            first_key = max(0, int(first_query) - reach + 1)
            last_key = last_query if tree.causal else min(length - 1, int(last_query) + reach - 1)
            seen[block, visited[visit_of[first_key] : visit_of[last_key] + 1]] = True
    return seen


def _wholly_seen(
    first: NDArray[np.int64], end: NDArray[np.int64], positions: NDArray[np.int64], reach: int
) -> NDArray[np.bool_]:
    """Return whether every query of a block sees every key of another. A block that the row does not fill never is."""
    starts = np.arange(0, len(positions), BLOCK)
    is_in_range = np.maximum.reduceat(first, starts) <= starts[:, None]
    is_in_range &= np.minimum.reduceat(end, starts) >= starts[:, None] + BLOCK
    distance = np.maximum.reduceat(positions, starts)[:, None] - np.minimum.reduceat(positions, starts)
    is_filled = starts + BLOCK <= len(positions)
    return is_in_range & is_filled & (distance < reach) & (reach > distance.T)


def _block_lists(table: NDArray[np.bool_], device: torch.device) -> BlockLists:
    columns = np.ascontiguousarray(np.argsort(~table, axis=1, kind="stable"))
    return BlockLists(
        counts=upload(table.sum(axis=1).reshape(1, 1, -1), device, torch.int32),
        columns=upload(columns.reshape(1, 1, *table.shape), device, torch.int32),
    )
