"""The members of `TokenTree` that held indices for attention kernels, which now work out their own.

numpy and torch are imported late, since `--help` imports this module.
"""

import itertools
from functools import cached_property
from types import SimpleNamespace
from typing import Any


def add_released_members(tree_class: Any) -> None:
    """Give `TokenTree` those members again."""
    members: dict[str, Any] = {
        "query_lengths": lambda tree: [len(segment) for segment in tree.segments],
        "key_lengths": lambda tree: [len(segment.path) for segment in tree.segments],
        "key_index": lambda tree: _on_device(tree, _paths(tree.segments)),
        "boundaries": _boundaries,
        "stacks": _stacks,
        "block_masks": lambda tree: {},
    }
    for name, function in members.items():
        member = cached_property(function)
        member.__set_name__(tree_class, name)
        setattr(tree_class, name, member)
    tree_class.along_paths = _along_paths


def _on_device(tree: Any, indices: Any) -> Any:
    import torch

    return torch.from_numpy(indices).to(tree.device)


def _paths(segments: list[Any]) -> Any:
    import numpy as np

    return np.concatenate([segment.path for segment in segments])


def _along_paths(self: Any, tensor: Any) -> Any:
    return tensor.index_select(0, self.key_index)


def _boundaries(tree: Any) -> tuple[Any, ...]:
    import numpy as np

    return tuple(_on_device(tree, np.cumsum([[0, *tree.query_lengths], [0, *tree.key_lengths]], 1, np.int32)))


def _stacks(tree: Any) -> SimpleNamespace:
    import numpy as np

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
