"""Computes what compiled flex attention computes, from all scores at once, and counts it as one launch."""

import functools

import torch

from tests.simulator import counters
from tests.simulator.host_views import dtype_name, require_on_device


def flex_attention(
    query,
    key,
    value,
    score_mod=None,
    block_mask=None,
    scale=None,
    enable_gqa=False,
    kernel_options=None,
    *,
    return_aux=None,
):
    """Return the result of torch's function of this name. A tensor that `score_mod` captures gets no gradient."""
    from torch.nn.attention.flex_attention import AuxOutput

    require_on_device(query, key, value)
    if not query.dtype == key.dtype == value.dtype:
        raise ValueError("flex attention: the query, the key and the value need one dtype.")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError("flex attention: the key has other heads than the query, without enable_gqa.")
    if block_mask is not None and block_mask.seq_lengths != (query.shape[2], key.shape[2]):
        raise ValueError("flex attention: the block mask was made for other lengths.")
    if scale is None:
        scale = query.shape[-1] ** -0.5
    attend = functools.partial(_attend, score_mod=score_mod, block_mask=block_mask, scale=scale)
    output, log_sum = _Fused.apply(query, key, value, attend)
    if return_aux is None:
        return output
    return output, AuxOutput(lse=log_sum if return_aux.lse else None)


class _Fused(torch.autograd.Function):
    """Like the kernel, it keeps no scores for the backward pass."""

    @staticmethod
    def forward(context, query, key, value, attend):
        context.save_for_backward(query, key, value)
        context.attend = attend
        with counters.one_launch("flex attention", dtype_name(query)):
            return attend(query, key, value)

    @staticmethod
    def backward(context, *gradients):
        inputs = [tensor.detach().requires_grad_() for tensor in context.saved_tensors]
        with counters.one_launch("flex attention backward", dtype_name(inputs[0])), torch.enable_grad():
            return *torch.autograd.grad(context.attend(*inputs), inputs, gradients), None


def _attend(query, key, value, score_mod, block_mask, scale):
    with torch.autocast(query.device.type, enabled=False):
        group = query.shape[1] // key.shape[1]
        scores = query.float() @ key.float().repeat_interleave(group, 1).mT * scale
        axes = [torch.arange(size, device=query.device) for size in scores.shape]
        indices = torch.meshgrid(*axes, indexing="ij")
        if score_mod:
            scores = score_mod(scores, *indices)
        if block_mask is not None:
            scores = scores.masked_fill(~_visible(block_mask, indices), -torch.inf)
        output = scores.softmax(-1) @ value.float().repeat_interleave(group, 1)
        return output.to(query.dtype), scores.logsumexp(-1)


def _visible(block_mask, indices):
    """The kernel skips the blocks that the mask does not list, whatever the mask's function says of them."""
    rows, columns = block_mask.BLOCK_SIZE
    listed = block_mask.to_dense().bool().repeat_interleave(rows, 2).repeat_interleave(columns, 3)
    queries, keys = block_mask.seq_lengths
    return listed[:, :, :queries, :keys] & block_mask.mask_mod(*indices)
