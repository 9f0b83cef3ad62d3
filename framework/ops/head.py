"""From hidden states to the log-probability of each label, one tile of logits at a time."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.device import compute_dtype

# Tokens and vocabulary entries per tile. A CPU wants a tile that stays in its cache, an accelerator few launches.
CPU_TILE = (1024, 1024)
ACCELERATOR_TILE = (4096, 16384)
# Tiles are kept for backward up to this many bytes, which saves one matrix product in four. The rest are recomputed.
KEPT_BYTES = 256 * 2**20


def reference_label_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """The definition, with all logits in memory."""
    logits = F.linear(hidden, weight, bias).float() * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return logits.log_softmax(-1).gather(1, labels[:, None])[:, 0]


def label_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """The fp32 log-probability of `labels` (tokens,) from `hidden` (tokens, width) and `weight` (vocabulary, width).

    The logits are `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)`.
    """
    needs_grad = any(tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias))
    kept_bytes = KEPT_BYTES if needs_grad and torch.is_grad_enabled() else 0
    hidden = hidden.to(compute_dtype(hidden))
    with torch.autocast(hidden.device.type, enabled=False):
        return _LabelLogprobs.apply(hidden, weight, bias, labels, scale, softcap, kept_bytes)


def _tiles(hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """The tokens and vocabulary entries of each tile, with those entries' weights in the dtype of `hidden`."""
    height, width = CPU_TILE if hidden.device.type == "cpu" else ACCELERATOR_TILE
    for left in range(0, len(weight), width):
        columns = slice(left, left + width)
        weights = weight[columns].to(hidden.dtype)
        for top in range(0, len(hidden), height):
            yield slice(top, top + height), columns, weights


def _logits(hidden: Tensor, weights: Tensor, bias: Tensor | None, scale: float, softcap: float | None) -> Tensor:
    logits = (hidden @ weights.T).float()
    if bias is not None:
        logits.add_(bias)
    if softcap is not None:
        return logits.mul_(scale / softcap).tanh_().mul_(softcap)
    return logits if scale == 1.0 else logits.mul_(scale)


def _locate(labels: Tensor, columns: slice, width: int) -> tuple[Tensor, Tensor]:
    """A column of the tile for each label, and whether the label really lies there."""
    offset = labels[:, None] - columns.start
    column = offset.clamp(0, width - 1)
    return column, column == offset


class _LabelLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        scale: float,
        softcap: float | None,
        kept_bytes: int,
    ) -> Tensor:
        # A label outside the vocabulary lies in no tile, and comes out as NaN.
        picked = hidden.new_full((len(hidden), 1), torch.nan, dtype=torch.float32)
        # The softmax's denominator is `total * exp(peak)`. Kept apart, large logits cost it no digits.
        peak, total = torch.full_like(picked, -torch.inf), torch.zeros_like(picked)
        ctx.kept = {}
        for number, (rows, columns, weights) in enumerate(_tiles(hidden, weight)):
            logits = _logits(hidden[rows], weights, None if bias is None else bias[columns], scale, softcap)
            column, inside = _locate(labels[rows], columns, len(weights))
            picked[rows] = torch.where(inside, logits.gather(1, column), picked[rows])
            shift = torch.maximum(peak[rows], logits.amax(1, keepdim=True))
            odds = logits.sub_(shift).exp_()
            total[rows] = total[rows] * (peak[rows] - shift).exp_() + odds.sum(1, keepdim=True)
            peak[rows] = shift
            kept_bytes -= odds.nbytes
            if kept_bytes >= 0 and softcap is None:  # A soft cap's slope needs the logits themselves.
                ctx.kept[number] = odds, shift
        ctx.save_for_backward(hidden, weight, bias, labels, peak, total)
        ctx.transform = scale, softcap
        return (picked - peak - total.log())[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, peak, total = ctx.saved_tensors
        scale, softcap = ctx.transform
        d_hidden, d_weight, d_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if needed else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        factor = scale * upstream[:, None]
        for number, (rows, columns, weights) in enumerate(_tiles(hidden, weight)):
            odds, shift = ctx.kept.pop(number, (None, peak[rows]))
            slope = None
            if odds is None:
                logits = _logits(hidden[rows], weights, None if bias is None else bias[columns], scale, softcap)
                slope = None if softcap is None else 1 - (logits / softcap).square_()
                odds = logits.sub_(shift).exp_()
            column, inside = _locate(labels[rows], columns, len(weights))
            d_logits = odds.mul_((shift - peak[rows]).exp_() / total[rows] * -factor[rows])
            d_logits.scatter_add_(1, column, inside * factor[rows])
            if slope is not None:
                d_logits.mul_(slope)
            if d_bias is not None:
                d_bias[columns].add_(d_logits.sum(0))
            d_logits = d_logits.to(hidden.dtype)
            if d_hidden is not None:
                _add_product(d_hidden[rows], d_logits, weights)
            if d_weight is not None:
                _add_product(d_weight[columns], d_logits.T, hidden[rows])
        return d_hidden, d_weight, d_bias, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)
