"""Tree attention on Ascend, on `npu_fusion_attention`. Each segment is a sequence whose keys are its whole path."""

import functools
import itertools

import torch
from torch import Tensor

from framework.ops.attention_plain import AttentionOptions
from framework.ops.tree import TokenTree

# Its `sparse_mode`. The last two count from the bottom right corner.
_NO_MASK, _CAUSAL, _BAND = 0, 3, 4
# The sequences that one call takes.
_MAX_SEQUENCES_PER_CALL = 1024


@functools.cache
def _pattern(device: torch.device) -> Tensor:
    """What those two modes take in place of a mask, whatever the lengths. True is masked."""
    with torch.inference_mode(False):
        return torch.ones(2048, 2048, dtype=torch.bool, device=device).triu(1)


def fusion_attention(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
    import torch_npu

    if options.window is not None:
        reach = options.window - 1
        mode = {"sparse_mode": _BAND, "pre_tockens": reach, "next_tockens": 0 if tree.causal else reach}
    else:
        mode = {"sparse_mode": _CAUSAL if tree.causal else _NO_MASK}
    outputs = []
    sizes = [
        (tree.query_lengths[first:][:_MAX_SEQUENCES_PER_CALL], tree.key_lengths[first:][:_MAX_SEQUENCES_PER_CALL])
        for first in range(0, len(tree.segments), _MAX_SEQUENCES_PER_CALL)
    ]
    queries = query.contiguous().split([sum(lengths) for lengths, _ in sizes])
    keys, values = (
        tree.along_paths(t).contiguous().split([sum(lengths) for _, lengths in sizes]) for t in (key, value)
    )
    for (query_lengths, key_lengths), *tensors in zip(sizes, queries, keys, values, strict=True):
        output, *_ = torch_npu.npu_fusion_attention(
            *tensors,
            query.shape[1],
            "TND",
            atten_mask=None if mode["sparse_mode"] == _NO_MASK else _pattern(query.device),
            scale=options.scale,
            keep_prob=1 - options.dropout,
            # The ends of the sequences, without a leading zero.
            actual_seq_qlen=list(itertools.accumulate(query_lengths)),
            actual_seq_kvlen=list(itertools.accumulate(key_lengths)),
            **mode,
        )
        outputs.append(output)
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
