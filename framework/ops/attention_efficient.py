"""Tree attention with torch's memory-efficient kernel, which needs no compiling and fits every CUDA GPU.

It serves what flash attention lacks: GPUs before Ampere, fp32, heads wider than 256 and values narrower than the keys.
It has no soft cap, no sinks and no window without a causal mask. It cannot be given dropout either, since with many
sequences in a call its backward pass draws other masks than its forward pass did.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from framework.core.private import torch_names
from framework.core.runtime.device import upload
from framework.ops.attention_cuda import MAX_SEQUENCES_PER_CALL, max_keys_per_call
from framework.ops.attention_pieces import Piece, SegmentRun, attend_in_pieces, key_copies, segment_run
from framework.ops.attention_reference import AttentionOptions, repeat_heads
from framework.ops.tree import Segment, TokenTree

# These are values of the kernel's `custom_mask_type`. The second aligns the last query with the last key.
_NO_MASK = 0
_CAUSAL = 2
# Backward's scratch memory has room for the call's longest sequence in each of its sequences, in tiles of this size.
_TILE = 64


@dataclass(frozen=True)
class _Call(Piece):
    """Some segments, and how the kernel is to take them.

    Attributes:
        run: Their lengths.
        window: The layer's window, or None if it hides no key from these segments.
        query_rows: Where the queries stand among the keys, if each key needs a query. The kernel's backward pass
            counts a window from a sequence's first query, and so is right only if that stands at the first key. The
            queries of a shared prefix are zeros, whose outputs are dropped.
    """

    run: SegmentRun
    window: int | None
    query_rows: Tensor | None

    def query_lengths(self) -> tuple[Tensor, int]:
        """Return the ends of the sequences' queries, and the most that one has."""
        if self.query_rows is None:
            return self.run.boundaries[0], self.run.longest_segment
        return self.run.boundaries[1], self.run.longest_path

    def spread(self, tensor: Tensor) -> Tensor:
        """Return a tensor with a row for each query as the kernel takes it, with a batch of one."""
        if self.query_rows is not None:
            zeros = tensor.new_zeros(self.run.key_ends[-1], *tensor.shape[1:])
            tensor = zeros.index_copy_(0, self.query_rows, tensor)
        return tensor.contiguous()[None]

    def collect(self, tensor: Tensor) -> Tensor:
        """Undo `spread`."""
        return tensor[0] if self.query_rows is None else tensor[0].index_select(0, self.query_rows)


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions
) -> Tensor:
    """Attend with each segment as a sequence whose keys are its path. It takes what `tree_attention` does."""
    return attend_in_pieces(query, key, value, _Efficient(), tree.derived(_calls, options.window), options)


class _Efficient:
    """The two operations behind torch's memory-efficient attention. In older torch they take no grouped heads."""

    def forward(self, inputs: Sequence[Tensor], piece: _Call, options: AttentionOptions) -> Sequence[Tensor]:
        query, key, value = inputs
        query_ends, longest_query = piece.query_lengths()
        output, log_sum, seed, offset, _, _ = torch_names.efficient_attention(
            piece.spread(query),
            repeat_heads(key, query).contiguous()[None],
            repeat_heads(value, query).contiguous()[None],
            bias=None,
            cu_seqlens_q=query_ends,
            cu_seqlens_k=piece.run.boundaries[1],
            max_seqlen_q=longest_query,
            max_seqlen_k=piece.run.longest_path,
            dropout_p=0.0,
            custom_mask_type=_CAUSAL if piece.run.causal else _NO_MASK,
            compute_log_sumexp=True,
            scale=options.scale,
            window_size=piece.window,
        )
        return piece.collect(output), log_sum, seed, offset

    def backward(
        self,
        gradient: Tensor,
        inputs: Sequence[Tensor],
        saved: Sequence[Tensor],
        piece: _Call,
        options: AttentionOptions,
    ) -> Sequence[Tensor]:
        query, key, value = inputs
        output, log_sum, seed, offset = saved
        query_ends, longest_query = piece.query_lengths()
        d_query, d_key, d_value, _ = torch_names.efficient_attention_backward(
            piece.spread(gradient),
            piece.spread(query),
            repeat_heads(key, query).contiguous()[None],
            repeat_heads(value, query).contiguous()[None],
            bias=None,
            out=piece.spread(output),
            cu_seqlens_q=query_ends,
            cu_seqlens_k=piece.run.boundaries[1],
            max_seqlen_q=longest_query,
            max_seqlen_k=piece.run.longest_path,
            logsumexp=log_sum,
            dropout_p=0.0,
            philox_seed=seed,
            philox_offset=offset,
            custom_mask_type=_CAUSAL if piece.run.causal else _NO_MASK,
            bias_requires_grad=False,
            scale=options.scale,
            window_size=piece.window,
        )
        return piece.collect(d_query), _sum_groups(d_key[0], key), _sum_groups(d_value[0], key)


def _sum_groups(gradient: Tensor, key: Tensor) -> Tensor:
    """Add up the gradients of the copies that `repeat_heads` made of each head."""
    if gradient.shape[1] == key.shape[1]:
        return gradient
    return gradient.unflatten(1, (key.shape[1], -1)).sum(2)


def _calls(tree: TokenTree, window: int | None) -> list[_Call]:
    """Split a tree so that neither a call's copies of keys nor its scratch memory outgrow the tree by much."""
    max_keys = max_keys_per_call(tree)
    has_window = window is not None and any(len(segment.path) > window for segment in tree.segments)
    groups: list[list[Segment]] = [[]]
    keys = 0
    longest = _TILE
    for segment in tree.segments:
        if window is not None:  # The keys before the window of the segment's first token are left out.
            segment = replace(segment, path=segment.path[-(len(segment) + window - 1) :])
        queries = len(segment.path) if has_window else len(segment)
        count = len(groups[-1]) + 1
        scratch = count * max(longest, queries)
        is_full = keys + len(segment.path) > max_keys or scratch > 2 * max_keys or count > MAX_SEQUENCES_PER_CALL
        if is_full and groups[-1]:
            groups.append([])
            keys = 0
            longest = _TILE
        groups[-1].append(segment)
        keys += len(segment.path)
        longest = max(longest, queries)
    return [_call(segments, tree, window) for segments in groups]


def _call(segments: list[Segment], tree: TokenTree, window: int | None) -> _Call:
    run = segment_run(segments, tree)
    if window is not None and run.longest_path <= window:
        window = None
    query_rows = None
    if window is not None and run.query_ends != run.key_ends:
        ends = zip(segments, run.key_ends[1:], strict=True)
        rows = np.concatenate([np.arange(end - len(segment), end) for segment, end in ends])
        query_rows = upload(rows, tree.device)
    return _Call(run.queries, run.keys, run, window, query_rows, key_copies=key_copies(segments, tree))
