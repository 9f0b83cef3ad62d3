"""Attention for one new token of each of many samples, which read their prompts' keys and values from one copy."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from framework.core.runtime.device import upload
from framework.ops.attention_reference import AttentionOptions


class Branches:
    """Says which prompt each sample continues.

    Args:
        parents: For each sample, the index of its prompt. They are sorted, and every prompt has a sample.
        lengths: The length of each prompt.
        width: The length to which the prompts' keys are padded.
        device: Where the tensors go.

    Attributes:
        distances: (samples, 1, 1, width) How far each key lies before the sample's first token. Padding has 0 or less.
        is_padding: The mask of the padding, in that shape, or None if there is none.
    """

    def __init__(self, parents: np.ndarray, lengths: np.ndarray, width: int, device: torch.device) -> None:
        counts = np.bincount(parents)
        # The samples of a prompt are the rows of one matrix product, and a prompt that has fewer gets idle rows.
        self._grid = len(counts), int(counts.max())
        slots = parents * counts.max() + np.arange(len(parents)) - (counts.cumsum() - counts)[parents]
        self._slots = None if counts.min() == counts.max() else upload(slots, device)
        self.distances = upload(lengths[parents, None] - np.arange(width), device)[:, None, None]
        self.is_padding = None if lengths.min() == width else self.distances <= 0

    def times_prompt(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each sample's `rows` (samples, heads, n, a) by its prompt's `matrices` (prompts, heads, a, b)."""
        prompts, samples = self._grid
        if self._slots is not None:
            rows = rows.new_zeros(prompts * samples, *rows.shape[1:]).index_copy_(0, self._slots, rows)
        grouped = rows.unflatten(0, (prompts, samples)).transpose(1, 2).flatten(2, 3)
        products = (grouped @ matrices).unflatten(2, (samples, -1)).transpose(1, 2).flatten(0, 1)
        return products if self._slots is None else products[self._slots]


@dataclass
class LayerCache:
    """The keys and values of one layer.

    Attributes:
        of_prompts: The prompts' keys and values, each (prompts, heads, width, head size).
        of_samples: Room for the samples' own, each (samples, heads, most new tokens, head size).
    """

    of_prompts: list[Tensor]
    of_samples: list[Tensor]


def decoding_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: LayerCache,
    branches: Branches,
    index: int,
    options: AttentionOptions,
) -> Tensor:
    """Store the new token of each sample in `cache`, and attend from it to its prompt and to the sample so far.

    Args:
        query: (samples, heads, head size) The new tokens' queries.
        key: (samples, key heads, head size) Their keys.
        value: (samples, key heads, value size) Their values.
        cache: The layer's earlier keys and values.
        branches: Which prompt each sample continues.
        index: How many tokens each sample has in `cache` already.
        options: The layer's scale, window, soft cap and sinks.

    Returns:
        A tensor of shape (samples, heads, value size).
    """
    prompt_keys, prompt_values = cache.of_prompts
    own_keys, own_values = cache.of_samples
    own_keys[:, :, index] = key
    own_values[:, :, index] = value
    width = prompt_keys.shape[2]
    own = slice(max(0, index + 1 - (options.window or index + 1)), index + 1)
    query = query.to(own_keys.dtype).unflatten(1, (key.shape[1], -1))
    parts = branches.times_prompt(query, prompt_keys.mT), query @ own_keys[:, :, own].mT
    scores = torch.cat(parts, -1).float().mul_(options.scale)
    if options.softcap is not None:
        scores = scores.div_(options.softcap).tanh_().mul_(options.softcap)
    if branches.is_padding is not None:
        scores[..., :width].masked_fill_(branches.is_padding, -torch.inf)
    if options.window is not None:
        scores[..., :width].masked_fill_(branches.distances + index >= options.window, -torch.inf)
    keys = scores.shape[-1]
    if options.sinks is not None:
        sinks = options.sinks.float().view(*query.shape[1:3], 1)
        scores = torch.cat([scores, sinks.expand(len(query), -1, -1, -1)], -1)
    weights = scores.softmax(-1).to(own_values.dtype)
    output = (
        branches.times_prompt(weights[..., :width], prompt_values) + weights[..., width:keys] @ own_values[:, :, own]
    )
    return output.flatten(1, 2)
