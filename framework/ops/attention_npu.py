"""Tree attention on Ascend, with `npu_fusion_attention`. Each segment is a sequence whose keys are its path."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from framework.ops.attention_pieces import MAX_KEY_COPIES, Recomputed, SegmentRun, attend_in_pieces, segment_runs
from framework.ops.attention_reference import AttentionOptions
from framework.ops.tree import TokenTree

# These are values of the kernel's `sparse_mode`. The last two align the mask at the bottom right corner.
_NO_MASK = 0
_CAUSAL = 3
_BAND = 4
_MAX_SEQUENCES_PER_CALL = 1024


def fusion_attention(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
    """Attend with Ascend's kernel. If the tree shares a prefix, backward repeats the call, so as to keep no copy."""
    runs = tree.derived(segment_runs, _MAX_SEQUENCES_PER_CALL, MAX_KEY_COPIES * len(tree))
    if len(runs) == 1 and isinstance(runs[0].keys, slice):
        return _attend_run((query, key, value), runs[0], options)
    return attend_in_pieces(query, key, value, Recomputed(_attend_run), runs, options)


def _attend_run(inputs: Sequence[Tensor], run: SegmentRun, options: AttentionOptions) -> Tensor:
    import torch_npu

    if options.window is not None:
        reach = options.window - 1
        mode = {"sparse_mode": _BAND, "pre_tockens": reach, "next_tockens": 0 if run.causal else reach}
    else:
        mode = {"sparse_mode": _CAUSAL if run.causal else _NO_MASK}
    output, *_ = torch_npu.npu_fusion_attention(
        *(tensor.contiguous() for tensor in inputs),
        inputs[0].shape[1],
        "TND",
        atten_mask=None if mode["sparse_mode"] == _NO_MASK else _mask_pattern(inputs[0].device),
        scale=options.scale,
        keep_prob=1 - options.dropout,
        # It takes the ends of the sequences without a leading zero.
        actual_seq_qlen=run.query_ends[1:],
        actual_seq_kvlen=run.key_ends[1:],
        **mode,
    )
    return output


@functools.cache
def _mask_pattern(device: torch.device) -> Tensor:
    """Return what the causal and band modes take as their mask, whatever the lengths. True means masked."""
    with torch.inference_mode(False):
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)
