"""Computes the log-probability of each label from the hidden states, without ever holding all logits."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.runtime.device import compute_dtype
from framework.ops.autograd import Context
from framework.ops.head_cuda import TritonHead
from framework.ops.head_tiled import Gradients, SoftmaxState, TiledHead, VocabularyPart
from framework.ops.kernel_choice import KernelChoice, first_that_passes, require_close, with_gradients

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
    """Compute what `label_logprobs` does in the plainest way, with all (tokens, vocabulary) logits in memory."""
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
    weight_copy: Tensor | None = None,
) -> Tensor:
    """Compute each label's log-probability, with memory that does not grow with tokens times vocabulary.

    The logits are `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)`.

    Args:
        hidden: (tokens, width) The hidden state that predicts each label.
        weight: (vocabulary, width) The head's weight.
        labels: (tokens,) Token ids. One outside the vocabulary gives NaN.
        bias: (vocabulary,) The head's bias.
        scale: The factor on the logits.
        softcap: The bound of the logits, or None to leave out the tanh.
        part: This rank's shard, if `weight` and `bias` are split across ranks by vocabulary.
        direction: (tokens,) Non-negative weights, of which the caller promises that the result's gradient will be a
            multiple. The gradients are then computed during the forward pass, a chunk of tokens at a time, and no
            logit is computed twice. If the promise is broken, they are NaN.
        weight_copy: `weight` in the compute dtype, if the caller has that already.

    Returns:
        (tokens,) The log-probabilities, in fp32.
    """
    needs_grad = any(tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias))
    hidden = hidden.to(compute_dtype(hidden))
    head_class = choose_head(hidden.device, hidden.dtype).implementation
    head = head_class(hidden, weight if weight_copy is None else weight_copy, bias, labels, scale, softcap, part)
    kept_bytes = KEPT_BYTES if hidden.device.type == "cpu" else ACCELERATOR_KEPT_BYTES
    with torch.autocast(hidden.device.type, enabled=False):
        if not (needs_grad and torch.is_grad_enabled()):
            return head.forward()[0]
        if direction is None:
            return _GradientInBackward.apply(hidden, weight, bias, head, kept_bytes)
        return _GradientInForward.apply(hidden, weight, bias, head, kept_bytes, direction.float())


def label_margins(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    scale: float,
    softcap: float | None,
    part: VocabularyPart | None,
) -> Tensor:
    """Return each label's logit minus the largest, without gradients. The arguments are those of `label_logprobs`."""
    hidden = hidden.to(compute_dtype(hidden))
    head_class = choose_head(hidden.device, hidden.dtype).implementation
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        logps, softmax = head_class(hidden, weight, bias, labels, scale, softcap, part).forward()
        return logps + softmax.sum_exp.log()[:, 0]


def gradient_buffer(tensor: Tensor | None, needed: bool) -> Tensor | None:
    """Return fp32 zeros in the shape of `tensor`, or None if there is no tensor or its gradient is not needed."""
    return torch.zeros_like(tensor, dtype=torch.float32) if needed and tensor is not None else None


class _GradientInBackward(torch.autograd.Function):
    """Handles any upstream gradient. The backward pass recomputes the logits that did not fit in `kept_bytes`."""

    @staticmethod
    def forward(
        ctx: Context[tuple[SoftmaxState, Callable[..., TiledHead]]],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: TiledHead,
        kept_bytes: int,
    ) -> Tensor:
        logps, softmax = head.forward(kept_bytes)
        ctx.save_for_backward(hidden, head.weight, bias, head.labels)
        # The head is rebuilt in backward, so that its tensors are held only through `save_for_backward`.
        ctx.carried = softmax, functools.partial(type(head), scale=head.scale, softcap=head.softcap, part=head.part)
        return logps

    @staticmethod
    def backward(ctx: Context[tuple[SoftmaxState, Callable[..., TiledHead]]], upstream: Tensor) -> Gradients:
        hidden, weight, bias, labels = ctx.saved_tensors
        softmax, build_head = ctx.carried
        d_hidden, d_weight, d_bias = map(gradient_buffer, (hidden, weight, bias), ctx.needs_input_grad)
        with torch.autocast(upstream.device.type, enabled=False):
            build_head(hidden, weight, bias, labels).add_gradients(softmax, upstream, d_hidden, d_weight, d_bias)
        return d_hidden, d_weight, d_bias, None, None


class _GradientInForward(torch.autograd.Function):
    """Computes the gradients for `direction` during the forward pass. The backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Context[tuple[Gradients, Tensor]],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: TiledHead,
        kept_bytes: int,
        direction: Tensor,
    ) -> Tensor:
        d_hidden, d_weight, d_bias = map(gradient_buffer, (hidden, weight, bias), ctx.needs_input_grad)
        ctx.carried = (d_hidden, d_weight, d_bias), direction
        head = replace(head, weight=head.weight.to(hidden.dtype))
        # All ranks of a split vocabulary must use the same chunks, so the largest shard sets their size.
        vocabulary_size = head.part.widest if head.part else len(weight)
        chunk_size = max(1, kept_bytes // (head.bytes_per_kept_logit(hidden) * vocabulary_size))
        logps = torch.empty_like(direction)
        for start in range(0, len(hidden), chunk_size):
            rows = slice(start, start + chunk_size)
            chunk_head = replace(head, hidden=hidden[rows], labels=head.labels[rows])
            logps[rows], softmax = chunk_head.forward(kept_bytes)
            chunk_d_hidden = None if d_hidden is None else d_hidden[rows]
            chunk_head.add_gradients(softmax, direction[rows], chunk_d_hidden, d_weight, d_bias)
        return logps

    @staticmethod
    def backward(ctx: Context[tuple[Gradients, Tensor]], upstream: Tensor) -> Gradients:
        gradients, direction = ctx.carried
        del ctx.carried  # The gradients are scaled in place, so they can be used only once.
        return *scaled_to(gradients, direction, upstream), None, None, None


def scaled_to(gradients: Gradients, direction: Tensor, upstream: Tensor) -> Gradients:
    """Turn gradients that were computed for `direction`, in place, into those for `upstream`, a multiple of it."""
    factor = upstream.sum() / direction.sum().clamp(min=torch.finfo().tiny)
    # A wrong `direction` must not train silently. Raising would need a device sync, so the gradients become NaN.
    is_multiple = ((upstream - factor * direction).abs() <= 1e-3 * upstream.abs()).all()
    factor = torch.where(is_multiple, factor, torch.nan)
    return tuple(None if gradient is None else gradient.mul_(factor) for gradient in gradients)


@functools.cache
def choose_head(device: torch.device, dtype: torch.dtype) -> KernelChoice:
    """Return the fastest head that is correct on this device. Its `implementation` is `TiledHead` or a subclass."""
    triton = KernelChoice("triton", "one kernel each way reads the logits of labelled tokens once", TritonHead)
    plain = KernelChoice("chunked", "logits are made a tile at a time, for labelled tokens only", TiledHead)
    check = functools.partial(check_head, device=device, dtype=dtype)
    return first_that_passes([triton] if device.type == "cuda" else [], plain, check, device)


def check_head(head_class: type[TiledHead], device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless `head_class` gives the reference's outputs and gradients."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight, random_bias, upstream = (
        torch.randn(shape, generator=generator).to(device, dtype).float().requires_grad_()
        for shape in ((19, 24), (5003, 24), (5003,), (19,))
    )
    labels = torch.linspace(0, len(weight) - 1, len(hidden)).long().to(device)
    # The first case keeps its logits for backward. The second has a bias and a soft cap, and recomputes them.
    for bias, scale, softcap, kept_bytes in ((None, 0.25, None, KEPT_BYTES), (random_bias, 0.5, 4.0, 0)):
        inputs = [hidden, weight] if bias is None else [hidden, weight, bias]
        expected = reference_label_logprobs(hidden, weight, labels, bias, scale, softcap)
        head = head_class(hidden.to(dtype), weight, bias, labels, scale, softcap)
        actual = _GradientInBackward.apply(head.hidden, weight, bias, head, kept_bytes)
        require_close(with_gradients(actual, inputs, upstream), with_gradients(expected, inputs, upstream), dtype)
