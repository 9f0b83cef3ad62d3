"""Tree attention on CUDA, with flash attention or flex attention."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from framework.ops.attention_pieces import SegmentRun, attend_in_pieces, segment_runs
from framework.ops.attention_reference import AttentionOptions
from framework.ops.tree import TokenTree


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
    """Attend with variable-length flash attention, in which each segment is a sequence whose keys are its path."""
    return attend_in_pieces(query, key, value, _Flash(), tree.derived(segment_runs), options)


class _Flash:
    """The two calls behind torch's `varlen_attn`, which itself has no dropout, and no grouped heads in torch 2.11."""

    def forward(self, inputs: Sequence[Tensor], piece: SegmentRun, options: AttentionOptions) -> Sequence[Tensor]:
        positional, named = _flash_arguments(piece, options)
        output, log_sum, random_state, unused, _ = torch.ops.aten._flash_attention_forward(
            *(tensor.contiguous() for tensor in inputs), *positional, False, **named
        )
        return output, log_sum, random_state, unused

    def backward(
        self,
        gradient: Tensor,
        inputs: Sequence[Tensor],
        saved: Sequence[Tensor],
        piece: SegmentRun,
        options: AttentionOptions,
    ) -> Sequence[Tensor]:
        positional, named = _flash_arguments(piece, options)
        output, log_sum, random_state, unused = saved
        contiguous = (tensor.contiguous() for tensor in inputs)
        return torch.ops.aten._flash_attention_backward(
            gradient, *contiguous, output, log_sum, *positional, random_state, unused, **named
        )


def _flash_arguments(run: SegmentRun, options: AttentionOptions) -> tuple[tuple[Any, ...], dict[str, Any]]:
    # A window counts the keys to the left and to the right of the query, without the query itself. -1 is no limit.
    left = -1 if options.window is None else options.window - 1
    right = 0 if run.causal else left
    # The longest segment is only an upper bound. At 1, flash attention takes a path for decoding that regroups heads.
    lengths = max(2, run.longest_segment), run.longest_path
    positional = *run.boundaries, *lengths, options.dropout, (left, right) == (-1, 0)
    return positional, {"scale": options.scale, "window_size_left": left, "window_size_right": right}


def flex_attention(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
    """Attend with soft caps, sinks or fp32. It reads the flat row in place, and skips the blocks that no query sees."""
    from torch.nn.attention.flex_attention import AuxRequest

    _, attend = _compiled()
    output, extra = attend(
        *(tensor.transpose(0, 1)[None] for tensor in (query, key, value)),
        score_mod=options.softcap and _capped(options.softcap),
        block_mask=tree.derived(_block_mask, options.window),
        scale=options.scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=options.sinks is not None),
    )
    if options.sinks is not None:  # A sink takes its share of the softmax, and adds nothing to the output.
        output = output * torch.sigmoid(extra.lse - options.sinks[:, None])[..., None].to(output.dtype)
    return output[0].transpose(0, 1)


def _block_mask(tree: TokenTree, window: int | None) -> Any:
    first, end, positions = tree.viewers

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = (query >= first[key]) & (query < end[key])
        return seen if window is None else seen & ((positions[query] - positions[key]).abs() < window)

    create_block_mask, _ = _compiled()
    return create_block_mask(sees, None, None, len(tree), len(tree), tree.device)


@functools.cache
def _compiled() -> tuple[Any, Any]:
    from torch.nn.attention import flex_attention as flex

    return torch.compile(flex.create_block_mask, dynamic=True), torch.compile(flex.flex_attention, dynamic=True)


@functools.cache
def _capped(softcap: float) -> Callable[..., Tensor]:
    return lambda score, *indices: softcap * torch.tanh(score / softcap)
