"""Emulates torch's memory-efficient attention on sequences laid end to end, with its checks, as read in torch 2.13.

The real kernel gives wrong gradients, and no error, in two cases that are refused here:

- With a window and fewer queries than keys, backward counts the window from the first key, and forward from the last.
- With dropout, forward gives every sequence and head the same random numbers, and backward gives each its own.
"""

import math

import torch

from tests.simulator import counters
from tests.simulator.band_attention import BandAttention
from tests.simulator.cards import Card, current_card
from tests.simulator.host_views import dtype_name, on_device, on_host, require_on_device

_library = torch.library.Library("aten", "IMPL")
_NO_MASK = 0
_FROM_TOP_LEFT = 1
_FROM_BOTTOM_RIGHT = 2
_LOG_SUM_ALIGNMENT = 32
_QUERY_TILE = 64
_MAX_GRID_DEPTH = 65535


def install(card: Card) -> None:
    """Register the two operations on a CUDA card."""
    if card.kind == "cuda":
        _library.impl("_efficient_attention_forward", _forward, "CUDA")
        _library.impl("_efficient_attention_backward", _backward, "CUDA")


def _forward(
    query,
    key,
    value,
    bias,
    query_ends,
    key_ends,
    longest_query,
    longest_key,
    dropout,
    mask_type,
    compute_log_sumexp=False,
    *,
    scale=None,
    seqlen_k=None,
    window_size=None,
):
    with counters.one_launch("efficient attention", dtype_name(query)):
        _require(seqlen_k is None, "seqlen_k is not emulated")
        _check_tensors(query, key, value, bias)
        _check_sequences(query_ends, key_ends, longest_query, dropout, mask_type, window_size)
        band = _band(query, query_ends, key_ends, mask_type, scale, window_size)
        output = band.forward(query[0], key[0], value[0])[None]
        log_sum = _log_sum(query, query_ends, longest_query if compute_log_sumexp else 0)
        # Outside a CUDA graph, the state of dropout's generator is on the host.
        seed = torch.empty((), dtype=torch.int64)
        return output, log_sum, seed, torch.empty_like(seed), longest_query, longest_key or 0


def _backward(
    gradient,
    query,
    key,
    value,
    bias,
    output,
    query_ends,
    key_ends,
    longest_query,
    longest_key,
    log_sum,
    dropout,
    seed,
    offset,
    mask_type,
    bias_requires_grad,
    *,
    scale=None,
    num_splits_key=None,
    window_size=None,
    shared_storage_dqdkdv=False,
):
    with counters.one_launch("efficient attention backward", dtype_name(query)):
        _require(not bias_requires_grad and not shared_storage_dqdkdv, "these options are not emulated")
        _check_tensors(query, key, value, bias)
        _check_sequences(query_ends, key_ends, longest_query, dropout, mask_type, window_size)
        require_on_device(gradient, output, log_sum)
        _require(gradient.dtype == output.dtype == query.dtype, "the gradient and the output need the query's dtype")
        _require(gradient.shape == output.shape == (*query.shape[:3], value.shape[3]), "the output has another shape")
        _require(output.is_contiguous(), "the output is read without its strides")
        _require(0 < longest_query <= query.shape[1], "Invalid max_seqlen_q")
        _require(0 < longest_key <= key.shape[1], "Invalid max_seqlen_k")
        _require(on_host(key_ends).diff().max() <= longest_key, "a sequence has more keys than its stated maximum")
        _require(log_sum.equal(_log_sum(query, query_ends, longest_query)), "the log-sum-exp is not this call's")
        if window_size and mask_type == _FROM_BOTTOM_RIGHT:
            _require(query_ends.equal(key_ends), "with a window, gradients are wrong unless each key has a query")
        # The queries' gradients are added up in fp32, with room for the longest sequence in each.
        rows = (len(query_ends) - 1) * math.ceil(longest_query / _QUERY_TILE) * _QUERY_TILE
        scratch = query.new_empty(rows, *query.shape[2:], dtype=torch.float32)
        band = _band(query, query_ends, key_ends, mask_type, scale, window_size)
        _check_output(band.forward(query[0], key[0], value[0]), output[0], gradient[0])
        d_query, d_key, d_value = band.backward(gradient[0], query[0], key[0], value[0])
        del scratch
        return d_query[None], d_key[None], d_value[None], None


def _band(query, query_ends, key_ends, mask_type, scale, window_size):
    return BandAttention(
        query_ends=on_host(query_ends).tolist(),
        key_ends=on_host(key_ends).tolist(),
        # Unlike flash attention's, this window counts the query's own key. 0 is none.
        left=window_size - 1 if window_size else None,
        right=None if mask_type == _NO_MASK else 0,
        scale=query.shape[3] ** -0.5 if scale is None else scale,
        dropout=0.0,
        seed=0,
    )


def _log_sum(query, query_ends, longest_query):
    """Return a tensor of the real shape. Only backward reads it, so it just holds a mark of each sequence."""
    width = math.ceil(longest_query / _LOG_SUM_ALIGNMENT) * _LOG_SUM_ALIGNMENT
    return on_device(on_host(query_ends)[1:, None, None].expand(-1, query.shape[2], width), torch.float32)


def _check_output(expected, output, gradient):
    """The real backward pass reads the output, in its product with the gradient."""
    difference = (on_host(output).float() - on_host(expected).float()) * on_host(gradient).float()
    # Where the gradient has overflowed, as it may in fp16, the product is not a number.
    _require(not (difference.abs() > 0).any(), "the output is not that of the forward pass")


def _check_tensors(query, key, value, bias):
    require_on_device(query, key, value)
    card = current_card()
    _require(bias is None, "cu seqlen + bias not supported")
    _require(query.dim() == key.dim() == value.dim() == 4, "tensors must be (batch, tokens, heads, size)")
    _require(len(query) == len(key) == len(value) == 1, "cu_seqlen only supports batch_size=1")
    _require(key.shape[1] == value.shape[1], "the key and the value need one length")
    _require(query.shape[2] == key.shape[2] == value.shape[2], "it takes no grouped heads")
    _require(query.shape[3] == key.shape[3], "the query and the key need one size of head")
    _require(query.dtype == key.dtype == value.dtype, "the query, the key and the value need one dtype")
    dtypes = [torch.float32, torch.float16, *([torch.bfloat16] if card.has_bf16 else [])]
    _require(query.dtype in dtypes, "no kernel found to launch")
    for tensor in (query, key, value):
        _require(tensor.stride(3) == 1, "the last dimension must be contiguous")
        # Only GPUs before Ampere have kernels for unaligned heads.
        offsets = tensor.data_ptr(), tensor.stride(1) * tensor.itemsize, tensor.stride(2) * tensor.itemsize
        _require(card.capability < (8, 0) or all(offset % 16 == 0 for offset in offsets), "no kernel found to launch")


def _check_sequences(query_ends, key_ends, longest_query, dropout, mask_type, window_size):
    _require(query_ends is not None and key_ends is not None, "only calls with cu_seqlens are emulated")
    require_on_device(query_ends, key_ends)
    for ends in (query_ends, key_ends):
        _require(ends.dtype == torch.int32 and ends.dim() == 1 and ends.is_contiguous(), "the ends must be int32 lists")
    _require(len(query_ends) == len(key_ends), "the queries and the keys need the same number of sequences")
    _require(len(query_ends) - 1 <= _MAX_GRID_DEPTH, "invalid configuration argument")
    _require(longest_query is not None, "max_seqlen_q is required")
    _require(on_host(query_ends).diff().max() <= longest_query, "a sequence has more queries than its stated maximum")
    _require(mask_type in (_NO_MASK, _FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT), "invalid value for custom_mask_type")
    _require(mask_type != _FROM_TOP_LEFT or query_ends.equal(key_ends), "that mask is emulated only for squares")
    _require(not window_size or mask_type != _NO_MASK, "a window needs a causal mask")
    _require(not dropout, "with cu_seqlens, backward does not drop what forward did")


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"efficient attention: {message}.")
