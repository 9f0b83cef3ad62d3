"""Takes a token tree through the sparse, compressed and chunked attention of stock transformers models.

What such a layer attends to depends on a token's place in its sequence, so a part of it is unfolded. There are two
choices of that part, and the start-up check picks the first that is exact.

- `indexer`: only the module that selects each token's keys is unfolded. Tree attention then attends to that selection,
  and no weight outside the indexer meets a token twice.
- `attention`: the whole attention module is unfolded, under the model's own masks and attention. The rest of the layer
  still shares tokens.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from framework.core import BaseModel
from framework.models.layers import decoder_layers
from framework.models.patches.attention import selection_mask
from framework.models.patches.context import setting
from framework.models.patches.recurrent import find_mixers, recurring_along
from framework.models.patches.replace import replace_forward_with_method, replace_global
from framework.models.patches.unfolding import Patched, call_unfolded, require_same_tree
from framework.ops.tree_nodes import TreeNodes, Unfolding

SparsePart = Literal["indexer", "attention"]
_INDEXER = "indexer"
# In the start-up check, an indexer keeps this many keys, so that short sequences lose some.
_TEST_BUDGET = 2


@dataclass(frozen=True)
class _Pass:
    nodes: TreeNodes
    part: SparsePart


class _Unfoldable(Patched, Protocol):
    folded_forward: Callable[..., Any]


_current_pass: ContextVar[_Pass | None] = ContextVar("sparse_pass", default=None)
_indexed_part: ContextVar[Unfolding | None] = ContextVar("indexed_part", default=None)
_has_test_budget = ContextVar("has_test_budget", default=False)


def unfolding_attention(nodes: TreeNodes, part: SparsePart | None) -> AbstractContextManager[None]:
    """Return a context in which this `part` of each attention layer is unfolded from the tree's flat row."""
    return setting(_current_pass, None if part is None else _Pass(nodes, part))


@contextmanager
def small_budgets() -> Iterator[None]:
    """Make indexers drop keys even of a short sequence inside the block."""
    with setting(_has_test_budget, True):
        yield


def find_attention(model: nn.Module) -> list[nn.Module]:
    """Return the attention module of each decoder layer that has one."""
    mixers = set(find_mixers(model))
    children = (child for layer in decoder_layers(model) for child in layer.children())
    return [child for child in children if type(child).__name__.endswith("Attention") and child not in mixers]


def find_indexers(model: nn.Module) -> list[nn.Module]:
    """Return the modules that select the keys of an attention module."""
    return [indexer for one in find_attention(model) if (indexer := getattr(one, _INDEXER, None)) is not None]


def is_unfoldable(module: nn.Module) -> bool:
    """Return whether this module follows `unfolding_attention`."""
    return hasattr(module, "folded_forward")


def enable_sparse_attention(model: nn.Module) -> None:
    """Make the model's attention follow `unfolding_attention`, and make its indexers prefer the earliest of a tie."""
    for modules, forward in ((find_attention(model), _attention_forward), (find_indexers(model), _indexer_forward)):
        for module in modules:
            if not is_unfoldable(module):
                patched = cast(_Unfoldable, module)
                patched.folded_forward = module.forward
                patched.had_tree = False
                replace_forward_with_method(module, forward)
    # These are globals of the modeling file, so they change for every model in the process.
    for file in {sys.modules[cls.__module__] for module in find_attention(model) for cls in type(module).__mro__}:
        if stock := getattr(file, "select_topk_indices", None):
            select = functools.partial(_select, inspect.unwrap(stock))
            replace_global(file, "select_topk_indices", functools.update_wrapper(select, inspect.unwrap(stock)))
        if hasattr(file, "build_attention_mask_from_topk"):
            replace_global(file, "build_attention_mask_from_topk", _mask_of_selection)


def unfolded_masks(model: BaseModel, nodes: TreeNodes, dtype: torch.dtype) -> dict[str, Tensor | None]:
    """Return the model's own masks for the unfolded batch. Its padding is at the right, and so needs none."""
    from transformers.masking_utils import create_masks_for_generate

    tokens = nodes.unfolded.tokens
    embeddings = torch.empty(*tokens.shape, 0, dtype=dtype, device=tokens.device)
    return create_masks_for_generate(model.config, embeddings, None, None)


def _select(stock: Callable[..., Tensor], scores: Tensor, budget: int, deterministic: bool = False) -> Tensor:
    """Stand for `select_topk_indices`, whose default choice among equal scores depends on the batch's width."""
    budget = min(budget, _TEST_BUDGET) if _has_test_budget.get() else budget
    unfolding = _indexed_part.get()
    if unfolding is None or scores.shape[:-1] != unfolding.tokens.shape:
        return stock(scores, budget, deterministic=True)
    # Sorting takes most of an indexer's time, and folding drops the padding and the repeats of shared tokens.
    own = stock(scores.flatten(0, 1).index_select(0, unfolding.entries), budget, deterministic=True)
    indices = own.new_full((unfolding.tokens.numel(), own.shape[-1]), -1)
    return indices.index_copy_(0, unfolding.entries, own).unflatten(0, unfolding.tokens.shape)


def _mask_of_selection(config: object, topk_indices: Tensor, *others: Any, **options: Any) -> object:
    """Stand for `build_attention_mask_from_topk`, whose mask would be as wide as the whole flat row."""
    from transformers.masking_utils import build_attention_mask_from_topk

    current = _current_pass.get()
    if current is None or current.part != "indexer":
        return build_attention_mask_from_topk(config, topk_indices, *others, **options)
    return selection_mask(topk_indices[0])


def _attention_forward(module: _Unfoldable, *args: object, **kwargs: object) -> Any:
    current = _current_pass.get()
    require_same_tree(module, current is not None)
    if current is None or current.part != "attention":
        return module.folded_forward(*args, **kwargs)
    return _call(module, current.nodes, current.nodes.unfolded, args, kwargs)


def _indexer_forward(module: _Unfoldable, *args: object, **kwargs: object) -> Any:
    """Return, for each token of the flat row, the positions in its own sequence of the keys that it attends to."""
    current = _current_pass.get()
    if current is None or current.part != "indexer":
        return module.folded_forward(*args, **kwargs)
    parts = []
    for unfolding in current.nodes.unfolded_in_parts:
        with setting(_indexed_part, unfolding):
            parts.append(_call(module, current.nodes, unfolding, args, kwargs))
    if not all(isinstance(part, Tensor) and part.ndim == 3 for part in parts):
        raise NotImplementedError("its indexer returns more than each token's keys")
    widest = max(part.shape[-1] for part in parts)
    return torch.cat([F.pad(part, (0, widest - part.shape[-1]), value=-1) for part in parts], dim=1)


def _call(
    module: _Unfoldable, nodes: TreeNodes, unfolding: Unfolding, args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    own_counts = functools.partial(_own_counts, unfolding)
    arguments = tuple(map(own_counts, args)), {name: own_counts(value) for name, value in kwargs.items()}
    with recurring_along(nodes, None):  # A convolution inside the module has whole sequences already.
        return call_unfolded(module.folded_forward, unfolding, *arguments)


def _own_counts(unfolding: Unfolding, value: object) -> object:
    """Unfold an indexer's mask, which counts the tokens before each place in a row, and before its end."""
    if isinstance(value, Tensor) and value.shape == (1, unfolding.tree_size + 1):
        rows, width = unfolding.tokens.shape
        return value[:, : width + 1].repeat(rows, 1)
    return value
