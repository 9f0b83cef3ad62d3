"""What the makers document for their attention kernels, one query at a time and with nothing from `framework`."""

import itertools
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention


def _band(query, key, value, query_ends, key_ends, left, right, scale, dropout=0.0):
    """Each sequence's last query stands at its last key. None reaches without limit."""
    rows, group = [], query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    for (top, bottom), (first, last) in zip(itertools.pairwise(query_ends), itertools.pairwise(key_ends), strict=True):
        for row in range(top, bottom):
            own = last - (bottom - row)
            seen = slice(
                first if left is None else max(first, own - left), last if right is None else min(last, own + right + 1)
            )
            weights = (torch.einsum("hd,khd->hk", query[row], key[seen]) * scale).softmax(-1)
            rows.append(torch.einsum("hk,khd->hd", F.dropout(weights, dropout), value[seen]))
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key))
    return torch.stack(rows)


_FORWARD, _BACKWARD = torch.ops.aten._flash_attention_forward, torch.ops.aten._flash_attention_backward


def _bound(operation, args, kwargs):
    """Name the arguments after torch's own schema of the operation."""
    declared = operation.default._schema.arguments
    positional = [argument.name for argument in declared if not argument.kwarg_only]
    assert kwargs.keys() <= {argument.name for argument in declared}
    return SimpleNamespace(**dict(zip(positional, args, strict=True)), **kwargs)


def _flash(given, inputs, seed):
    assert given.cum_seq_q.dtype == given.cum_seq_k.dtype == torch.int32
    assert given.max_q >= given.cum_seq_q.diff().max()
    assert given.max_k >= given.cum_seq_k.diff().max()
    sizes = given.window_size_left, 0 if given.is_causal else given.window_size_right
    left, right = (None if size < 0 else size for size in sizes)
    with torch.random.fork_rng([]):
        torch.manual_seed(int(seed))
        ends = given.cum_seq_q.tolist(), given.cum_seq_k.tolist()
        return _band(*inputs, *ends, left, right, given.scale, given.dropout_p)


def flash_attention_forward(*args, **kwargs):
    given = _bound(_FORWARD, args, kwargs)
    assert given.return_debug_mask is False
    seed = torch.randint(2**31, ())
    output = _flash(given, (given.query, given.key, given.value), seed)
    # In place of the log-sum-exp stands a value by which backward knows that it was given this call's results.
    return output, output.sum((0, 2)), seed, torch.empty(0), None


@torch.enable_grad()
def flash_attention_backward(*args, **kwargs):
    given = _bound(_BACKWARD, args, kwargs)
    inputs = [tensor.detach().requires_grad_() for tensor in (given.query, given.key, given.value)]
    output = _flash(given, inputs, given.rng_state)
    torch.testing.assert_close((given.out, given.logsumexp), (output, output.sum((0, 2))))
    return torch.autograd.grad(output, inputs, given.grad_out)


def flex(query, key, value, score_mod, block_mask, scale, enable_gqa, kernel_options, return_aux):
    """torch's own has no backward pass on CPU. The mask's function is asked only in the blocks that are partly seen."""
    assert enable_gqa
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * scale
    scores = score_mod(scores, None, None, None, None) if score_mod else scores
    mask = flex_attention.create_mask(block_mask.mask_mod, 1, 1, *block_mask.seq_lengths, device="cpu")
    partly = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, block_mask)
    wholly = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, block_mask)
    scores = scores.masked_fill(~(wholly | (partly & mask)), -torch.inf)
    return scores.softmax(-1) @ value, flex_attention.AuxOutput(lse=scores.logsumexp(-1) if return_aux.lse else None)


def _listed(counts, columns, block_mask):
    """Return whether each pair of a query and a key lies in one of these blocks."""
    table = torch.zeros(columns.shape[2:], dtype=torch.bool)
    for row, count in enumerate(counts[0, 0]):
        table[row, columns[0, 0, row, :count]] = True
    height, width = block_mask.BLOCK_SIZE
    queries, keys = block_mask.seq_lengths
    return table.repeat_interleave(height, 0).repeat_interleave(width, 1)[:queries, :keys]


def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0, keep_prob=1.0,
    pre_tockens=2147483647, next_tockens=2147483647, inner_precise=0, prefix=None, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0,
):  # fmt: skip
    """After torch-npu 2.13's `_op_plugin_docs.py`."""
    assert (input_layout, head_num, key.shape) == ("TND", query.shape[1], value.shape)
    assert 1 <= len(actual_seq_qlen) == len(actual_seq_kvlen) <= 1024
    assert all(type(end) is int and end > 0 for end in (*actual_seq_qlen, *actual_seq_kvlen))
    left = right = None
    if atten_mask is not None:
        assert atten_mask.dtype == torch.bool
        assert atten_mask.equal(torch.arange(2048)[:, None] < torch.arange(2048))  # True is masked.
        left, right = {3: (None, 0), 4: (pre_tockens, next_tockens)}[sparse_mode]
    ends = [0, *actual_seq_qlen], [0, *actual_seq_kvlen]
    return _band(query, key, value, *ends, left, right, scale, 1 - keep_prob), None, None, None, 0, 0, 0
