"""Emulates the operations of torch that a device has and the CPU lacks, or has with other rules."""

import torch

from tests.simulator import counters
from tests.simulator.band_attention import BandAttention, draw_seed
from tests.simulator.cards import Card, current_card
from tests.simulator.host_views import dtype_name, on_device, on_host, require_on_device
from tests.simulator.operations import dispatch_key

_library = torch.library.Library("aten", "IMPL")


def install(card: Card) -> None:
    """Register the emulations."""
    kernels = {"histc": _histc, "_grouped_mm": _grouped_mm}
    if card.kind == "cuda":
        kernels["_flash_attention_forward"] = _flash_forward
        kernels["_flash_attention_backward"] = _flash_backward
        kernels["addmm.dtype_out"] = _addmm_into
        kernels["mm.dtype"] = _mm_as
    for name, kernel in kernels.items():
        _library.impl(name, kernel, dispatch_key(card), allow_override=True)
    # Only a CUDA build has a kernel for this, which would call the driver.
    for key in ("CUDA", "AutogradCUDA"):
        _library.impl("_fused_rms_norm", torch.ops.aten._fused_rms_norm.default.decompose, key, allow_override=True)


def _histc(tensor, bins=100, min=0, max=0):
    """A device also takes integers."""
    counters.add_launch("histc", dtype_name(tensor))
    return on_device(on_host(tensor).float().histc(bins, min, max), tensor.dtype)


def _grouped_mm(left, right, offs=None, bias=None, out_dtype=None):
    """torch has one kernel for all groups only in bf16 on Hopper. Elsewhere it reads the ends, and loops."""
    require_on_device(left, right, offs, bias)
    if current_card().capability == (9, 0) and left.dtype == torch.bfloat16:
        counters.add_launch("_grouped_mm", dtype_name(left))
    elif offs is None:
        counters.add_launch("bmm", dtype_name(left))
    else:
        counters.add_wait("_grouped_mm reads the ends of its groups")
        for _ in range(len(offs)):
            counters.add_launch("mm", dtype_name(left))
    return on_device(torch._grouped_mm(on_host(left), on_host(right), on_host(offs), on_host(bias), out_dtype))


def _addmm_into(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    """cuBLAS can add a product of 16-bit matrices to one in fp32."""
    require_on_device(total, left, right, out)
    counters.add_launch("addmm", dtype_name(left))
    operands = (on_host(tensor).float() for tensor in (total, left, right))
    on_host(out).copy_(torch.addmm(*operands, beta=beta, alpha=alpha))
    return out


def _mm_as(left, right, out_dtype):
    require_on_device(left, right)
    counters.add_launch("mm", dtype_name(left))
    return on_device(on_host(left).float() @ on_host(right).float(), out_dtype)


def _flash_forward(
    query, key, value, query_ends, key_ends, longest_query, longest_key, dropout, causal, debug_mask, **options
):
    with counters.one_launch("flash attention", dtype_name(query)):
        _check_flash(query, key, value, query_ends, key_ends, longest_query, longest_key)
        seed = draw_seed(query.device) if dropout else 0
        output = _flash_band(query, query_ends, key_ends, dropout, causal, seed, **options).forward(query, key, value)
        # Only the kernel's own backward pass reads the log-sum-exp, and this one does without.
        log_sum = query.new_empty((query.shape[1], len(query)), dtype=torch.float32)
        random_state = on_device(torch.tensor([seed, 0]))
        return output, log_sum, random_state, random_state.new_empty(()), query.new_empty(0)


def _flash_backward(
    gradient,
    query,
    key,
    value,
    output,
    log_sum,
    query_ends,
    key_ends,
    longest_query,
    longest_key,
    dropout,
    causal,
    random_state,
    unused,
    **options,
):
    with counters.one_launch("flash attention backward", dtype_name(query)):
        _check_flash(query, key, value, query_ends, key_ends, longest_query, longest_key)
        require_on_device(gradient, output, log_sum, random_state)
        _require(gradient.dtype == output.dtype == query.dtype, "the gradient and the output need the query's dtype")
        _require(gradient.shape == output.shape == query.shape, "the gradient and the output need the query's shape")
        _require(log_sum.shape == (query.shape[1], len(query)), "the log-sum-exp must be (heads, tokens)")
        seed = int(on_host(random_state)[0])
        band = _flash_band(query, query_ends, key_ends, dropout, causal, seed, **options)
        return band.backward(gradient, query, key, value)


def _flash_band(
    query, query_ends, key_ends, dropout, causal, seed, scale=None, window_size_left=-1, window_size_right=-1
):
    if causal:
        window_size_right = 0
    return BandAttention(
        query_ends=on_host(query_ends).tolist(),
        key_ends=on_host(key_ends).tolist(),
        left=None if window_size_left < 0 else window_size_left,
        right=None if window_size_right < 0 else window_size_right,
        scale=query.shape[2] ** -0.5 if scale is None else scale,
        dropout=dropout,
        seed=seed,
    )


def _check_flash(query, key, value, query_ends, key_ends, longest_query, longest_key):
    """Refuse what torch's variable-length flash attention refuses, or would silently get wrong."""
    require_on_device(query, key, value, query_ends, key_ends)
    _require(current_card().has_flash_attention, "it needs an Ampere GPU or a newer one")
    _require(query.dtype in (torch.float16, torch.bfloat16), "it takes only fp16 and bf16")
    _require(query.dtype == key.dtype == value.dtype, "the query, the key and the value need one dtype")
    _require(key.shape == value.shape, "the key and the value need one shape")
    _require(query.shape[2] % 8 == 0 and query.shape[2] <= 256, "a head's size must be a multiple of 8, up to 256")
    for tensor in (query, key, value):
        _require(tensor.stride(-1) == 1 and tensor.data_ptr() % 16 == 0, "misaligned address")
    for ends, longest in ((query_ends, longest_query), (key_ends, longest_key)):
        _require(ends.dtype == torch.int32 and ends.is_contiguous(), "the ends must be contiguous and in int32")
        _require(on_host(ends).diff().max() <= longest, "a sequence is longer than its stated maximum")


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"flash attention: {message}.")
