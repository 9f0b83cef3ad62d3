"""Attention in which the tokens of a span, such as an image's, also see the later ones of that span."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.runtime.device import upload
from framework.ops.attention_reference import AttentionOptions, explicit_attention, repeat_heads
from framework.ops.tree import TokenTree

LayerKind = Literal["full", "sliding"]
Attend = Callable[[Tensor, Tensor, Tensor, TokenTree, AttentionOptions], Tensor]
"""Takes queries, keys and values of shape (tokens, heads, head size), and returns a tensor shaped like the queries."""


@dataclass(frozen=True, eq=False)
class Span:
    """The last `size` tokens of `path`, which holds the flat row's indices of a sequence up to the span's end."""

    path: np.ndarray
    size: int


def spans_of(tree: TokenTree, is_inside: np.ndarray) -> tuple[Span, ...]:
    """Return each run of the tokens that `is_inside` marks in the flat row, once. None may be shared in part."""
    spans = []
    for segment in tree.segments:
        edges = np.flatnonzero(np.diff(is_inside[segment.path], prepend=False, append=False)).reshape(-1, 2)
        spans += [Span(segment.path[:end], end - start) for start, end in edges if segment.path[start] >= segment.start]
    return tuple(spans)


def with_spans(attend: Attend, spans: tuple[Span, ...], kinds: Collection[LayerKind]) -> Attend:
    """Return `attend`, changed so that in layers of these `kinds` a span's tokens see all of their span."""
    return functools.partial(_attend_with_spans, attend, spans, kinds) if spans and kinds else attend


def _attend_with_spans(
    attend: Attend,
    spans: tuple[Span, ...],
    kinds: Collection[LayerKind],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    tree: TokenTree,
    options: AttentionOptions,
) -> Tensor:
    """Let the causal kernel serve all tokens, and then attend again for those of the spans."""
    output = attend(query, key, value, tree, options)
    if ("full" if options.window is None else "sliding") not in kinds:
        return output
    owns = []
    parts = []
    for own, seen, mask in tree.derived(_indices, spans, options.window):
        inputs = [query.index_select(0, own), key.index_select(0, seen), value.index_select(0, seen)]
        parts.append(_attend_all(*(tensor.to(output.dtype) for tensor in inputs), mask=mask, options=options))
        owns.append(own)
    return output.index_copy(0, torch.cat(owns), torch.cat(parts).to(output.dtype))


def _indices(tree: TokenTree, spans: Sequence[Span], window: int | None) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    """Return each span's queries, the keys that any of them sees, and a mask if not all see them all."""
    found = []
    for span in spans:
        seen = span.path if window is None else span.path[-(span.size + window - 1) :]
        mask = None
        if window is not None and len(seen) > window:
            distances = np.arange(len(seen) - span.size, len(seen))[:, None] - np.arange(len(seen))
            mask = upload(distances < window, tree.device)
        found.append((upload(seen[-span.size :], tree.device), upload(seen, tree.device), mask))
    return found


def _attend_all(*inputs: Tensor, mask: Tensor | None, options: AttentionOptions) -> Tensor:
    query, key, value = inputs
    if options.reshapes_scores:
        return explicit_attention(query, key, value, None if mask is None else mask.float().log(), options)
    query, key, value = [repeat_heads(one, query).transpose(0, 1)[None] for one in inputs]
    output = F.scaled_dot_product_attention(query, key, value, mask, options.dropout, scale=options.scale)
    return output[0].transpose(0, 1)
