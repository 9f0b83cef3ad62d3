"""Tree attention on CUDA, with flash attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import attention as torch_attention

from framework.core.private import torch_names
from framework.ops.attention_pieces import MAX_KEY_COPIES, SegmentRun, attend_in_pieces, key_copies, segment_runs
from framework.ops.attention_reference import AttentionOptions
from framework.ops.tree import TokenTree

# The sequences of a call are one side of the kernel's grid, which CUDA limits.
MAX_SEQUENCES_PER_CALL = 65535
# A small tree waits for the host, not for the GPU. It may gather this many keys to stay one call.
MIN_KEYS_PER_CALL = 8192


def max_keys_per_call(tree: TokenTree) -> int:
    """Return how many keys, copies included, a call of a variable-length kernel may gather."""
    return max(MAX_KEY_COPIES * len(tree), MIN_KEYS_PER_CALL)


def predates_flash() -> bool:
    """Return whether the GPU is older than Ampere, and so has no flash attention."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < 8


def has_flash3() -> bool:
    """Return whether FlashAttention 3 is installed on a Hopper GPU, and the user has not activated another version."""
    if find_spec("flash_attn_interface") is None or torch_attention.current_flash_attention_impl() not in (None, "FA3"):
        return False
    return torch.cuda.get_device_capability()[0] == 9


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions, uses_flash3: bool = False
) -> Tensor:
    """Attend with variable-length flash attention, in which each segment is a sequence whose keys are its path.

    It takes and returns what `tree_attention` does. With `uses_flash3` it runs FlashAttention 3, which has no dropout.
    """
    return attend_in_pieces(query, key, value, _Flash(uses_flash3), tree.derived(_runs), options)


def _runs(tree: TokenTree) -> list[SegmentRun]:
    runs = segment_runs(tree, MAX_SEQUENCES_PER_CALL, max_keys_per_call(tree))
    if len(runs) > 1:
        return runs
    return [replace(runs[0], key_copies=key_copies(tree.segments, tree))]


@dataclass(frozen=True)
class _Flash:
    """The two calls behind torch's `varlen_attn`, which has no dropout, and in older torch no grouped heads."""

    uses_flash3: bool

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
        output, log_sum, random_state, unused, _ = torch_names.flash_attention(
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
        return torch_names.flash_attention_backward(
            gradient, *contiguous, output, log_sum, *positional, random_state, unused, **named
        )


def _flash_arguments(run: SegmentRun, options: AttentionOptions) -> tuple[tuple[object, ...], dict[str, float]]:
    # A window counts the keys to the left and to the right of the query, without the query itself. -1 is no limit.
    left = -1 if options.window is None else options.window - 1
    right = 0 if run.causal else left
    # The longest segment is only an upper bound. At 1, flash attention takes a path for decoding that regroups heads.
    lengths = max(2, run.longest_segment), run.longest_path
    positional = *run.boundaries, *lengths, options.dropout, (left, right) == (-1, 0)
    return positional, {"scale": options.scale, "window_size_left": left, "window_size_right": right}
