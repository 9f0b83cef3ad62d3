"""From hidden states to the log-probability of each label, without ever holding all logits."""

import functools
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.runtime.device import compute_dtype
from framework.ops.head_cuda import TritonHead
from framework.ops.head_tiled import TiledHead, VocabularyPart
from framework.ops.kernel_choice import KernelChoice, first_that_passes, require_close

# Logits are kept for backward up to this many bytes, which saves one matrix product in four. The rest are recomputed.
KEPT_BYTES = 256 * 2**20
ACCELERATOR_KEPT_BYTES = 2 * 2**30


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
    part: VocabularyPart | None = None,
    direction: Tensor | None = None,
) -> Tensor:
    """The fp32 log-probability of `labels` (tokens,) from `hidden` (tokens, width) and `weight` (vocabulary, width).

    The logits are `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)`.

    A caller who knows that the result's gradient will be a multiple of `direction` (tokens,), which is not negative,
    may say so. Each run of tokens is then differentiated while its logits are at hand, and none is computed twice.
    """
    needs_grad = any(tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias))
    hidden = hidden.to(compute_dtype(hidden))
    head = choose_head(hidden.device, hidden.dtype).form(hidden, weight, bias, labels, scale, softcap, part)
    kept_bytes = KEPT_BYTES if hidden.device.type == "cpu" else ACCELERATOR_KEPT_BYTES
    with torch.autocast(hidden.device.type, enabled=False):
        if not (needs_grad and torch.is_grad_enabled()):
            return head.forward()[0]
        if direction is None:
            return _GradientLater.apply(hidden, weight, bias, head, kept_bytes)
        return _GradientAtOnce.apply(hidden, weight, bias, head, kept_bytes, direction.float())


def zero_gradient(tensor: Tensor | None, needed: bool) -> Tensor | None:
    return torch.zeros_like(tensor, dtype=torch.float32) if needed and tensor is not None else None


class _GradientLater(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: TiledHead, kept_bytes: int
    ) -> Tensor:
        logps, ctx.softmax = head.forward(kept_bytes)
        ctx.save_for_backward(hidden, weight, bias, head.labels)
        ctx.head = functools.partial(type(head), scale=head.scale, softcap=head.softcap, part=head.part)
        return logps

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = list(map(zero_gradient, saved[:3], ctx.needs_input_grad))
        with torch.autocast(upstream.device.type, enabled=False):
            ctx.head(*saved).add_gradients(ctx.softmax, upstream, *gradients)
        return *gradients, None, None


class _GradientAtOnce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: TiledHead,
        kept_bytes: int,
        direction: Tensor,
    ) -> Tensor:
        ctx.gradients = d_hidden, d_weight, d_bias = list(
            map(zero_gradient, (hidden, weight, bias), ctx.needs_input_grad)
        )
        ctx.direction, head = direction, replace(head, weight=weight.to(hidden.dtype))
        # The ranks of a split vocabulary must cut their tokens alike.
        size = max(1, kept_bytes // (head.kept_bytes_each(hidden) * (head.part.widest if head.part else len(weight))))
        logps = torch.empty_like(direction)
        for rows in (slice(top, top + size) for top in range(0, len(hidden), size)):
            run = replace(head, hidden=hidden[rows], labels=head.labels[rows])
            logps[rows], softmax = run.forward(kept_bytes)
            run.add_gradients(softmax, direction[rows], None if d_hidden is None else d_hidden[rows], d_weight, d_bias)
        return logps

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, direction = ctx.gradients, ctx.direction
        del ctx.gradients  # They are scaled in place, so they serve once.
        factor = upstream.sum() / direction.sum().clamp(min=torch.finfo().tiny)
        # A broken promise must not train silently, and asking the device whether it was kept would stall it.
        is_kept = ((upstream - factor * direction).abs() <= 1e-3 * upstream.abs()).all()
        factor = torch.where(is_kept, factor, torch.nan)
        return *(None if gradient is None else gradient.mul_(factor) for gradient in gradients), None, None, None


@functools.cache
def choose_head(device: torch.device, dtype: torch.dtype) -> KernelChoice:
    """Its `form` is a `TiledHead`."""
    triton = KernelChoice("triton", "one kernel each way reads the logits of labelled tokens once", TritonHead)
    plain = KernelChoice("chunked", "logits are made a tile at a time, for labelled tokens only", TiledHead)
    check = functools.partial(check_head, device=device, dtype=dtype)
    return first_that_passes([triton] if device.type == "cuda" else [], plain, check, device)


def check_head(form: type[TiledHead], device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless `form` gives the reference's outputs and gradients, with every option and with none."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight, bias, upstream = (
        torch.randn(shape, generator=generator).to(device, dtype).float().requires_grad_()
        for shape in ((19, 24), (5003, 24), (5003,), (19,))
    )
    labels = torch.linspace(0, len(weight) - 1, len(hidden)).long().to(device)
    for own_bias, scale, softcap in ((None, 0.25, None), (bias, 0.5, 4.0)):
        inputs = [hidden, weight, *([] if own_bias is None else [bias])]
        expected = reference_label_logprobs(hidden, weight, labels, own_bias, scale, softcap)
        head = form(hidden.to(dtype), weight, own_bias, labels, scale, softcap)
        actual = _GradientLater.apply(head.hidden, weight, own_bias, head, KEPT_BYTES * (softcap is None))
        results = [(logps, *torch.autograd.grad(logps, inputs, upstream)) for logps in (actual, expected)]
        require_close(results[0], results[1], dtype)
