"""The definition of tree attention, which every faster implementation is checked against.

Queries have the shape (tokens, heads, head size). Keys and values may have fewer heads, each of which then serves a
group of consecutive query heads.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.ops.tree import TokenTree


@dataclass(frozen=True)
class AttentionOptions:
    """How a layer turns query-key products into attention weights.

    Attributes:
        scale: The factor of each product.
        window: A query attends only to the keys that are fewer than this many positions away.
        softcap: If given, each score `s` becomes `softcap * tanh(s / softcap)`.
        sinks: (heads,) One logit for each head, which takes part in the softmax and has no value.
        dropout: The probability that an attention weight is dropped.
        selected: (tokens, budget) If given, a query attends only to the keys at these positions of its own sequence,
            none of which is later than itself. -1 stands for no key.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0
    selected: Tensor | None = None

    @property
    def reshapes_scores(self) -> bool:
        """Whether there is a soft cap or a sink, neither of which torch's fused attention has."""
        return self.softcap is not None or self.sinks is not None


def reference_attention(
    query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions
) -> Tensor:
    """Compute one softmax over the whole flat row, under an explicit mask. It takes what `tree_attention` takes."""
    mask = np.full((len(tree), len(tree)), -np.inf, np.float32)
    for path in tree.paths:
        reach = options.window or len(path)
        for depth, token in enumerate(path):
            if options.selected is None:
                mask[token, path[max(0, depth + 1 - reach) : depth + (1 if tree.causal else reach)]] = 0
            else:
                mask[token, path[[place for place in options.selected[token].tolist() if place >= 0]]] = 0
    return explicit_attention(query, key, value, torch.from_numpy(mask).to(query.device), options)


def explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: AttentionOptions
) -> Tensor:
    """Attend with all scores in memory. Tensors may have a batch dimension, and `mask` is added to the scores."""
    key = repeat_heads(key, query).transpose(-3, -2)
    value = repeat_heads(value, query).transpose(-3, -2)
    scores = (query.transpose(-3, -2) @ key.mT).float() * options.scale
    if options.softcap is not None:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    if mask is not None:
        scores = scores + mask
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = F.dropout(scores.softmax(-1)[..., : key.shape[-2]], options.dropout)
    return (weights.to(value.dtype) @ value).transpose(-3, -2)


def repeat_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """Return keys or values with as many heads as `query` has."""
    group = query.shape[-2] // tensor.shape[-2]
    return tensor if group == 1 else tensor.repeat_interleave(group, dim=-2)
