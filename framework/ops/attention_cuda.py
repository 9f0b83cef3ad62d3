"""Tree attention on CUDA, with flash attention or flex attention."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention as torch_attention

from framework.ops.attention_pieces import SegmentRun, attend_in_pieces, segment_runs
from framework.ops.attention_reference import AttentionOptions
from framework.ops.tree import TokenTree

# Flex attention is compiled again for each window, soft cap, dtype and gradient mode, and for short rows. Past the
# limit, which is 8 by default, it would run unfused and keep all scores. A soft cap cannot be traced as a variable.
_FLEX_COMPILER_SETTINGS = {"recompile_limit": 128, "specialize_float": True}


def predates_flash() -> bool:
    """Return whether the GPU is older than Ampere, and so has no flash attention."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < 8


def has_flash3() -> bool:
    """Return whether FlashAttention 3 is installed on a Hopper GPU, and the user has not activated another version."""
    if find_spec("flash_attn_interface") is None or torch_attention.current_flash_attention_impl() not in (None, "FA3"):
        return False
    return torch.cuda.get_device_capability()[0] == 9


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
    """Attend with variable-length flash attention, in which each segment is a sequence whose keys are its path."""
    return attend_in_pieces(query, key, value, _Flash(), tree.derived(segment_runs), options)


def flash3_attention(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
    """Attend as `varlen_attention` does, with FlashAttention 3, which has no dropout."""
    return attend_in_pieces(query, key, value, _Flash(uses_flash3=True), tree.derived(segment_runs), options)


@dataclass(frozen=True)
class _Flash:
    """The two calls behind torch's `varlen_attn`, which itself has no dropout, and no grouped heads in torch 2.11."""

    uses_flash3: bool = False

    def _activate(self) -> None:
        """torch swaps the kernel of these calls for the whole process, so each call makes sure of its own."""
        is_active = torch_attention.current_flash_attention_impl() == "FA3"
        if self.uses_flash3 and not is_active:
            torch_attention.activate_flash_attention_impl("FA3")
        elif is_active and not self.uses_flash3:
            torch_attention.restore_flash_attention_impl()

    def forward(self, inputs: Sequence[Tensor], piece: SegmentRun, options: AttentionOptions) -> Sequence[Tensor]:
        self._activate()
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
        self._activate()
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

    return _compile(flex.create_block_mask), _compile(flex.flex_attention)


def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=True)

    def call(*arguments: Any, **options: Any) -> Any:
        with torch._dynamo.config.patch(_FLEX_COMPILER_SETTINGS):
            return compiled(*arguments, **options)

    return call


@functools.cache
def _capped(softcap: float) -> Callable[..., Tensor]:
    return lambda score, *indices: softcap * torch.tanh(score / softcap)
