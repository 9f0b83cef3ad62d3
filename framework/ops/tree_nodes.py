"""A token tree as recurrent layers see it: runs of tokens without a branch, each continuing its parent's state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from framework.core.runtime.device import upload
from framework.ops.tree import Segment, TokenTree

# Scans work in chunks of about this many tokens, so padding a leaf up to a multiple of it costs nothing.
_CHUNK = 64
# Longer leaves are padded together while that makes the shortest at most this many times as long.
_MAX_PADDING = 1.25


class Unfolding(NamedTuple):
    """The indices that turn the flat row into a right-padded batch with a row for each of some segments, and back.

    Attributes:
        tokens: Each entry's token, of shape (segments, longest path).
        entries: For each token of those segments, the index of its entry in the flattened batch.
        tree_size: The length of the flat row.
    """

    tokens: Tensor
    entries: Tensor
    tree_size: int


@dataclass(frozen=True)
class Node:
    """The tokens `start:end` of the flat row. `parent` is the number of the node that they continue, or None."""

    start: int
    end: int
    parent: int | None
    is_leaf: bool

    def __len__(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class ScanCall:
    """One call of a scan, on nodes of one depth.

    Attributes:
        shape: The batch size and the length of its inputs.
        parents: For each node, the index of its initial state among the final states of the depth before.
        keeps_state: Whether any of its nodes has children.
        boundaries: If the nodes lie end to end in one row, their cumulative lengths, starting at 0.
    """

    shape: tuple[int, int]
    parents: Tensor | None
    keeps_state: bool
    boundaries: Tensor | None = None


@dataclass(frozen=True)
class ScanPlan:
    """The calls that scan a whole tree, by depth.

    Attributes:
        gather: The flat row's tokens in the order of the calls' inputs. None stands for the row as it is.
        scatter: For each token of the flat row, its index among the calls' outputs. It is None if `gather` is.
    """

    levels: list[list[ScanCall]]
    gather: Tensor | None
    scatter: Tensor | None


class TreeNodes:
    """Computes the indices that convolutions and scans need, once for all layers."""

    def __init__(self, tree: TokenTree) -> None:
        self.tree = tree
        self._windows: dict[int, tuple[Tensor, Tensor, Tensor]] = {}

    @cached_property
    def levels(self) -> list[dict[int, Node]]:
        """The nodes of each depth, by their numbers."""
        parent_tokens = np.arange(len(self.tree)) - 1
        for segment in self.tree.segments:
            shared = len(segment.path) - len(segment)
            parent_tokens[segment.start] = segment.path[shared - 1] if shared else -1
        jumps = np.flatnonzero(parent_tokens != np.arange(len(self.tree)) - 1)
        # A node starts where the row jumps to another branch, and after each token from which such a branch grows.
        starts = np.unique(np.concatenate([[0], jumps, parent_tokens[jumps] + 1])).tolist()
        ends = [*starts[1:], len(self.tree)]
        node_ending_at = {end - 1: number for number, end in enumerate(ends)}
        parents = [node_ending_at.get(int(parent_tokens[start])) for start in starts]
        inner = set(parents)
        depths: dict[int, int] = {}
        levels: list[dict[int, Node]] = []
        for number, (start, end, parent) in enumerate(zip(starts, ends, parents, strict=True)):
            depths[number] = depth = 0 if parent is None else depths[parent] + 1
            if depth == len(levels):
                levels.append({})
            levels[depth][number] = Node(start, end, parent, number not in inner)
        return levels

    @cached_property
    def batched_plan(self) -> ScanPlan:
        """A plan for any scan, whose calls are batches. Padding would change a final state, so only leaves get any."""
        levels = []
        for nodes in self.levels:
            groups: dict[tuple[bool, int], list[int]] = {}
            for number, node in nodes.items():
                size = _size_class(len(node)) if node.is_leaf else len(node)
                groups.setdefault((node.is_leaf, size), []).append(number)
            levels.append(list(groups.values()))
        return self._plan(levels, end_to_end=False)

    @cached_property
    def variable_length_plan(self) -> ScanPlan:
        """A plan for a kernel that takes `cu_seqlens`, with one call for each depth and no padding."""
        return self._plan([[list(nodes)] for nodes in self.levels], end_to_end=True)

    def _plan(self, groups_by_depth: Sequence[Sequence[list[int]]], end_to_end: bool) -> ScanPlan:
        device = self.tree.device
        levels = []
        gathered = []
        state_of: dict[int, int] = {}
        scatter = np.empty(len(self.tree), np.int64)
        size = 0
        for nodes, groups in zip(self.levels, groups_by_depth, strict=True):
            calls: list[ScanCall] = []
            with_state: list[int] = []
            for numbers in groups:
                members = [nodes[number] for number in numbers]
                lengths = [len(node) for node in members]
                for node in members:
                    width = len(node) if end_to_end else max(lengths)
                    # Padding repeats the last token. Its outputs are dropped, and no token comes after it.
                    gathered.append(np.minimum(np.arange(node.start, node.start + width), node.end - 1))
                    scatter[node.start : node.end] = np.arange(size, size + len(node))
                    size += width
                parents = [state_of[node.parent] for node in members if node.parent is not None]
                call = ScanCall(
                    shape=(1, sum(lengths)) if end_to_end else (len(members), max(lengths)),
                    parents=upload(np.array(parents), device) if parents else None,
                    keeps_state=not all(node.is_leaf for node in members),
                    boundaries=upload(np.cumsum([0, *lengths]), device) if end_to_end else None,
                )
                calls.append(call)
                if call.keeps_state:
                    with_state += numbers
            state_of = {number: index for index, number in enumerate(with_state)}
            levels.append(calls)
        gather = np.concatenate(gathered)
        if np.array_equal(gather, np.arange(len(self.tree))):
            return ScanPlan(levels, None, None)
        return ScanPlan(levels, upload(gather, device), upload(scatter, device))

    def windows(self, context: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the indices of a row in which each segment follows the `context` tokens before it on its path.

        Returns:
            For each entry of that row, its token; the entries that lie before the start of a sequence, and must be
            zero; and for each token of the flat row, its entry.
        """
        if context not in self._windows:
            parts = [
                np.pad(segment.path, (context, 0), constant_values=-1)[-len(segment) - context :]
                for segment in self.tree.segments
            ]
            tokens = np.concatenate(parts)
            segment_of_token = np.arange(len(parts)).repeat([len(part) - context for part in parts])
            entries = np.arange(len(self.tree)) + context * (segment_of_token + 1)
            device = self.tree.device
            self._windows[context] = (
                upload(tokens.clip(0), device),
                upload(np.flatnonzero(tokens < 0), device),
                upload(entries, device),
            )
        return self._windows[context]

    @cached_property
    def unfolded(self) -> Unfolding:
        """The whole tree as one batch."""
        return self._unfolding(self.tree.segments)

    @cached_property
    def unfolded_in_parts(self) -> list[Unfolding]:
        """The tree as batches of consecutive segments. With its padding, none has more tokens than the flat row."""
        parts: list[list[Segment]] = [[]]
        width = 0
        for segment in self.tree.segments:
            width = max(width, len(segment.path))
            if width * (len(parts[-1]) + 1) > len(self.tree):
                parts.append([])
                width = len(segment.path)
            parts[-1].append(segment)
        return list(map(self._unfolding, parts))

    def _unfolding(self, segments: Sequence[Segment]) -> Unfolding:
        width = max(len(segment.path) for segment in segments)
        tokens = np.stack([np.pad(segment.path, (0, width - len(segment.path)), mode="edge") for segment in segments])
        entries = [
            row * width + np.arange(len(segment.path) - len(segment), len(segment.path))
            for row, segment in enumerate(segments)
        ]
        device = self.tree.device
        return Unfolding(upload(tokens, device), upload(np.concatenate(entries), device), len(self.tree))


def _size_class(length: int) -> int:
    chunks = math.ceil(length / _CHUNK)
    return chunks if chunks <= 4 else 4 + math.ceil(math.log(chunks / 4, _MAX_PADDING))
