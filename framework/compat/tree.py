"""The members of `TokenTree` that held indices for attention kernels, which now work out their own."""

import itertools
from types import SimpleNamespace
from typing import Any

import numpy as np


def add_released_members(tree_class: Any) -> None:
    """Give `TokenTree` those members again."""
    tree_class.query_lengths = property(lambda tree: [len(segment) for segment in tree.segments])
    tree_class.key_lengths = property(lambda tree: [len(segment.path) for segment in tree.segments])
    tree_class.key_index = property(lambda tree: _on_device(tree, _paths(tree.segments)))
    tree_class.along_paths = _along_paths
    tree_class.boundaries = property(_boundaries)
    tree_class.stacks = property(_stacks)
    tree_class.block_masks = property(lambda tree: vars(tree).setdefault("block_masks", {}))


def _on_device(tree: Any, indices: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(indices).to(tree.device)


def _paths(segments: list[Any]) -> np.ndarray:
    return np.concatenate([segment.path for segment in segments])


def _along_paths(self: Any, tensor: Any) -> Any:
    return tensor.index_select(0, self.key_index)


def _boundaries(tree: Any) -> tuple[Any, ...]:
    return tuple(_on_device(tree, np.cumsum([[0, *tree.query_lengths], [0, *tree.key_lengths]], 1, np.int32)))


def _stacks(tree: Any) -> SimpleNamespace:
    by_shape: dict[tuple[int, int], list[Any]] = {}
    for segment in tree.segments:
        by_shape.setdefault((len(segment), len(segment.path)), []).append(segment)
    ordered = list(itertools.chain(*by_shape.values()))
    queries = np.concatenate([np.arange(segment.start, segment.end) for segment in ordered])
    return SimpleNamespace(
        shapes=[(len(members), *shape) for shape, members in by_shape.items()],
        queries=_on_device(tree, queries),
        keys=_on_device(tree, _paths(ordered)),
        inverse=_on_device(tree, queries.argsort()),
    )
