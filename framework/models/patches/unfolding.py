"""Runs a stock module on a padded batch of a token tree's sequences, in place of the tree's flat row.

That needs no knowledge of the module, but computes the tokens that sequences share again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from framework.core import TrainingError
from framework.core.private.torch_names import current_graph_task_id, tree_map_only
from framework.ops.tree_nodes import Unfolding


class Patched(Protocol):
    """A module that follows the tree of a context. It notes whether its latest call had one."""

    had_tree: bool


def require_same_tree(module: Patched, has_tree: bool) -> None:
    """Raise a TrainingError if backward runs the module again without the tree that its forward pass had."""
    if current_graph_task_id() != -1 and module.had_tree and not has_tree:
        raise TrainingError(
            "a layer is being recomputed without its token tree, which would give wrong gradients. "
            "Remove your own activation checkpointing, and set train.activation_checkpointing=true."
        )
    module.had_tree = has_tree


def call_unfolded(
    forward: Callable[..., Any], unfolding: Unfolding, args: Sequence[object], kwargs: Mapping[str, object]
) -> Any:
    """Call `forward` with a row for each sequence in any tensor of the flat row, and fold what it returns."""
    tokens, entries, tree_size = unfolding

    def unfold(value: Tensor) -> Tensor:
        if value.shape[:2] == (1, tree_size):
            return value[0].index_select(0, tokens.flatten()).unflatten(0, tokens.shape)
        return value

    def fold(value: Tensor) -> Tensor:
        return value.flatten(0, 1).index_select(0, entries)[None] if value.shape[:2] == tokens.shape else value

    args, kwargs = tree_map_only(Tensor, unfold, (args, kwargs))
    return tree_map_only(Tensor, fold, forward(*args, **kwargs))
