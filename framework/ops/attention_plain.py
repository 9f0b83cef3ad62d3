"""Tree attention for any device and any option: a block of queries at a time, against only the keys that it can see."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.private import torch_names
from framework.ops.attention_pieces import Index, Piece, Recomputed, as_index, attend_in_pieces, take
from framework.ops.attention_reference import AttentionOptions, explicit_attention, repeat_heads
from framework.ops.tree import Segment, TokenTree

# torch's CPU kernel skips masked keys only in steps of 512, so smaller blocks of queries waste less.
CPU_QUERY_BLOCK = 128
ACCELERATOR_QUERY_BLOCK = 1024
# From this length on, that waste is small, and a sequence that shares nothing is one causal call without a mask.
_CPU_LONG_SEQUENCE = 2048


@dataclass(frozen=True)
class Block(Piece):
    """The same positions of `count` segments of one shape, which a kernel takes as a batch.

    Attributes:
        query_positions: The positions that the queries have in their sequences.
        key_positions: The positions of the keys.
        causal: Whether a query attends to no later key.
        is_square: Whether these are whole causal sequences without a window, which need no mask.
    """

    count: int
    query_positions: range
    key_positions: range
    causal: bool
    is_square: bool = False

    def batched(self, tensor: Tensor) -> Tensor:
        """Return a (count * tokens, heads, size) tensor as (count, heads, tokens, size)."""
        return tensor.unflatten(0, (self.count, -1)).transpose(1, 2)

    def mask(self, options: AttentionOptions, like: Tensor) -> Tensor | None:
        """Return the additive mask, whose last dimensions are (queries, keys), or None if the kernel needs none."""
        if options.selected is not None:
            selected = take(options.selected, self.queries).unflatten(0, (self.count, 1, -1))
            # The first column takes the entries of -1.
            mask = like.new_full((*selected.shape[:-1], 1 + len(self.key_positions)), -torch.inf)
            return mask.scatter_(-1, selected.long() + 1, 0)[..., 1:].contiguous()
        window = options.window
        if self.is_square or (not self.causal and window is None):
            return None
        if self.causal:
            # Every causal mask is the bottom right corner of a larger one, so a few sizes serve all blocks.
            width = 1 << max(10, (len(self.key_positions) - 1).bit_length())
            larger = _causal_mask(_query_block(like.device), width, window, like.dtype, like.device)
            return larger[-len(self.query_positions) :, -len(self.key_positions) :]
        assert window is not None
        rows = torch.arange(self.query_positions.start, self.query_positions.stop, device=like.device)
        columns = torch.arange(self.key_positions.start, self.key_positions.stop, device=like.device)
        return torch.where((rows[:, None] - columns).abs() < window, 0, -torch.inf).to(like.dtype)


def blockwise_attention(
    query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions
) -> Tensor:
    """Attend with torch's own kernels. It takes and returns what `tree_attention` does."""
    missing = query.shape[-1] - value.shape[-1]
    if query.device.type == "cpu" and missing >= 0 and not (options.dropout or options.reshapes_scores):
        # The kernel takes values of the keys' size only. Latent attention has smaller ones.
        padded = F.pad(value, (0, missing)) if missing else value
        query, key, padded = (part if part.stride(-1) == 1 else part.contiguous() for part in (query, key, padded))
        blocks = tree.derived(_blocks, options.window, options.selected is None)
        output = attend_in_pieces(query, key, padded, _CpuFlash(), blocks, options)
        return output[..., :-missing] if missing else output
    if not tree.causal and options.window is None and not options.reshapes_scores:
        return _attend_unshared(query, key, value, tree, options)
    blocks = tree.derived(_blocks, options.window, False)
    return attend_in_pieces(query, key, value, Recomputed(_attend_block), blocks, options)


class _CpuFlash:
    """torch's flash attention for CPUs. Unlike the public function, these two calls leave the saving to the caller."""

    def forward(self, inputs: Sequence[Tensor], piece: Block, options: AttentionOptions) -> Sequence[Tensor]:
        output, log_sum = torch_names.cpu_flash_attention(
            *map(piece.batched, inputs),
            is_causal=piece.is_square,
            attn_mask=piece.mask(options, inputs[0]),
            scale=options.scale,
        )
        return _flattened(output), log_sum

    def backward(
        self,
        gradient: Tensor,
        inputs: Sequence[Tensor],
        saved: Sequence[Tensor],
        piece: Block,
        options: AttentionOptions,
    ) -> Sequence[Tensor]:
        output, log_sum = saved
        gradients = torch_names.cpu_flash_attention_backward(
            *map(piece.batched, (gradient, *inputs, output)),
            log_sum,
            dropout_p=0.0,
            is_causal=piece.is_square,
            attn_mask=piece.mask(options, gradient),
            scale=options.scale,
        )
        return [_flattened(tensor) for tensor in gradients]


def _attend_block(inputs: Sequence[Tensor], block: Block, options: AttentionOptions) -> Tensor:
    query, key, value = inputs
    mask = block.mask(options, query)
    if options.reshapes_scores:
        query, key, value = (tensor.unflatten(0, (block.count, -1)) for tensor in inputs)
        return explicit_attention(query, key, value, mask, options).flatten(0, 1)
    on_cpu = query.device.type == "cpu"
    if not on_cpu:
        # The kernels that take a mask there take no grouped heads, and want the mask aligned in memory.
        key = repeat_heads(key, query)
        value = repeat_heads(value, query)
        mask = None if mask is None else mask.clone()
    output = F.scaled_dot_product_attention(
        block.batched(query),
        block.batched(key),
        block.batched(value),
        attn_mask=mask,
        dropout_p=options.dropout,
        scale=options.scale,
        enable_gqa=on_cpu,
    )
    return _flattened(output)


def _attend_unshared(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
    """Attend within each text of an encoder's batch, which has no copies or masks that would be worth recomputing."""
    blocks = tree.derived(_blocks, None, False)
    order, inverse = tree.derived(_block_order)
    sizes = [block.count * len(block.query_positions) for block in blocks]
    parts = zip(*(take(tensor, order).split(sizes) for tensor in (query, key, value)), strict=True)
    outputs = [_attend_block(inputs, block, options) for inputs, block in zip(parts, blocks, strict=True)]
    return take(torch.cat(outputs), inverse)


def _flattened(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _query_block(device: torch.device) -> int:
    return CPU_QUERY_BLOCK if device.type == "cpu" else ACCELERATOR_QUERY_BLOCK


@functools.lru_cache(maxsize=8)
def _causal_mask(queries: int, keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an additive mask in which the last query stands at the last key."""
    with torch.inference_mode(False):
        seen = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
        if window is not None:
            seen.triu_(keys - queries - window + 1)
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)


def _stacks(tree: TokenTree) -> Iterator[list[Segment]]:
    """Yield segments of one shape, with at most as many keys between them as the tree has tokens."""
    by_shape: dict[tuple[int, int], list[Segment]] = {}
    for segment in tree.segments:
        by_shape.setdefault((len(segment), len(segment.path)), []).append(segment)
    for (_, keys), segments in by_shape.items():
        size = len(tree) // keys
        yield from (segments[first : first + size] for first in range(0, len(segments), size))


def _block_order(tree: TokenTree) -> tuple[Index, Index]:
    """Return the tokens of a tree that shares nothing in the order of its stacks, and the way back."""
    order = np.concatenate([segment.path for stack in _stacks(tree) for segment in stack])
    return as_index(order, tree.device), as_index(order.argsort(), tree.device)


def _blocks(tree: TokenTree, window: int | None, skips_masks: bool) -> list[Block]:
    blocks = []
    for stack in _stacks(tree):
        paths = np.stack([segment.path for segment in stack])
        length = paths.shape[1]
        shared = length - len(stack[0])
        reach = window or length
        is_square = skips_masks and tree.causal and shared == 0 and _CPU_LONG_SEQUENCE <= length <= reach
        size = len(stack[0])
        if not is_square and (tree.causal or reach < length):
            size = math.ceil(size / math.ceil(size / _query_block(tree.device)))
        for top in range(shared, length, size):
            queries = range(top, min(top + size, length))
            last_key = queries.stop if tree.causal else min(length, queries.stop + reach - 1)
            keys = range(max(0, top + 1 - reach), last_key)
            rows = as_index(paths[:, queries.start : queries.stop].ravel(), tree.device)
            columns = as_index(paths[:, keys.start : keys.stop].ravel(), tree.device)
            blocks.append(Block(rows, columns, len(stack), queries, keys, tree.causal, is_square))
    return blocks
