"""Plugs tree attention into stock transformers models.

The tree is passed instead of the attention mask. It thus reaches every layer, even one that is recomputed in backward,
together with the sliding window that the model's mask would have had. With no tree the model uses its own attention.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from framework.core import BaseModel
from framework.core.private.transformers_names import attention_implementation
from framework.core.runtime.device import compute_dtype
from framework.models.patches.context import setting
from framework.ops import AttentionOptions, TokenTree, tree_attention
from framework.ops.attention_spans import Attend
from framework.ops.eager_call import eager_call, register

_PREFIX = "tree_or_"
# Tree attention has no counterpart of these arguments. On a short test tree, leaving them out may change nothing.
_UNSUPPORTED_ARGUMENTS = "block_indices", "indices", "position_bias", "sinks"


@dataclass(frozen=True)
class _TreeMask:
    """What the layers receive as their attention mask."""

    tree: TokenTree
    attend: Attend
    window: int | None = None
    selected: Tensor | None = None

    def __getitem__(self, index: tuple[slice, ...]) -> "_TreeMask":
        """Allow a slice that keeps everything. Gemma 4 takes one before the layers that share keys."""
        if any(part not in (slice(None), slice(0, None)) for part in index):
            raise TypeError("a token tree cannot be sliced like an attention mask")
        return self


_current_tree: ContextVar[_TreeMask | None] = ContextVar("current_tree", default=None)


def attending_to(tree: TokenTree, attend: Attend = tree_attention) -> AbstractContextManager[None]:
    """Make a model that has tree attention enabled run `attend` over `tree` in the forward passes inside."""
    return setting(_current_tree, _TreeMask(tree, attend))


def current_tree() -> TokenTree | None:
    """Return the tree of the forward pass that is under way, if it has one."""
    mask = _current_tree.get()
    return None if mask is None else mask.tree


def selection_mask(selected: Tensor) -> object:
    """Return what a layer takes as its mask, to attend over the present tree to the keys that it has `selected`."""
    mask = _current_tree.get()
    assert mask is not None
    return replace(mask, selected=selected)


def stock_attention(model: BaseModel) -> str:
    """Return the name of the attention that the model uses without a tree, such as "sdpa"."""
    return str(attention_implementation(model.config)).removeprefix(_PREFIX)


def enable_tree_attention(model: BaseModel) -> None:
    """Switch the model to an attention that follows a tree inside `attending_to`, and is eager or SDPA outside."""
    from transformers import AttentionInterface, AttentionMaskInterface

    # Other implementations are recognised by their name inside transformers, so they cannot be wrapped.
    stock = "eager" if stock_attention(model) == "eager" else "sdpa"
    AttentionInterface.register(_PREFIX + stock, functools.partial(_attend, stock))
    AttentionMaskInterface.register(_PREFIX + stock, functools.partial(_make_mask, stock))
    set_attention(model, _PREFIX + stock)


def set_attention(model: BaseModel, name: str) -> None:
    """Set the attention of every part that the model has. transformers would warn about absent towers."""
    config = model.config
    in_use = {id(getattr(module, "config", config)) for module in model.modules()}
    # A tower that has only eager attention keeps it.
    in_use -= {id(module.config) for module in model.modules() if not getattr(module, "_supports_sdpa", True)}
    in_use.add(id(config.get_text_config()))
    parts = [key for key in config.sub_configs if id(getattr(config, key)) in in_use]
    model.set_attn_implementation(dict.fromkeys(["", *parts], name))


def _make_mask(stock: str, **arguments: Any) -> _TreeMask | Tensor | None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    mask = _current_tree.get()
    if mask is None:
        return ALL_MASK_ATTENTION_FUNCTIONS[stock](**arguments)
    window = arguments.get("local_size")
    if window is not None and not mask.tree.causal:
        # Encoders disagree on whether a key at exactly that distance is seen, so the model's mask function is asked.
        zero = torch.tensor(0)
        if arguments["mask_function"](zero, zero, zero + window, zero):
            window += 1
    return replace(mask, window=window)


def _attend(
    stock: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **arguments: Any
) -> tuple[Tensor, Tensor | None]:
    if not isinstance(attention_mask, _TreeMask):
        return _stock_function(stock, module)(module, query, key, value, attention_mask, **arguments)
    for name in _UNSUPPORTED_ARGUMENTS:
        if arguments.get(name) is not None and (name != "indices" or attention_mask.selected is None):
            raise NotImplementedError(f"its attention takes {name}")
    options = AttentionOptions(
        scale=arguments.get("scaling") or query.shape[-1] ** -0.5,
        window=attention_mask.window,
        softcap=arguments.get("softcap"),
        sinks=arguments.get("s_aux"),
        dropout=arguments.get("dropout", 0.0),
        selected=attention_mask.selected,
    )
    # transformers has the shape (1, heads, tokens, head size), and tree attention (tokens, heads, head size).
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if not torch.compiler.is_compiling():
        return attention_mask.attend(query, key, value, attention_mask.tree, options)[None], None
    dtype = compute_dtype(query)
    inputs = [query.to(dtype), key.to(dtype), value.to(dtype)]
    if options.sinks is not None:
        inputs.append(options.sinks)
    name = _register_attention(options.scale, options.window, options.softcap, options.dropout)
    return eager_call(name, inputs, (*query.shape[:2], value.shape[2]), dtype)[None], None


@torch.compiler.assume_constant_result
def _register_attention(scale: float, window: int | None, softcap: float | None, dropout: float) -> str:
    """Return the name under which a compiled layer calls attention with these options on the current tree."""

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        mask = _current_tree.get()
        assert mask is not None
        return mask.attend(query, key, value, mask.tree, AttentionOptions(scale, window, softcap, sinks, dropout))

    return register(f"attention{scale, window, softcap, dropout}", attend)


def _stock_function(stock: str, module: nn.Module) -> Callable[..., tuple[Tensor, Tensor | None]]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if stock != "eager":
        return ALL_ATTENTION_FUNCTIONS[stock]
    # Each of transformers' modeling files defines its eager attention, and registers it nowhere.
    files = (sys.modules[cls.__module__] for cls in type(module).__mro__)
    return next(file.eager_attention_forward for file in files if hasattr(file, "eager_attention_forward"))
