"""A linear head and the KTO loss in one operation, with the interface of Liger Kernel 0.8's."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.core.runtime.device import compute_dtype
from framework.ops.head import choose_head, zero_gradient

# A row's gradient is known once its own logits are, so rows are differentiated a group at a time, while those are at
# hand. A group's logits may take these bytes, or 1/16 of the weight's gradient. A longer row recomputes the rest.
CPU_GROUP_BYTES = 8 * 2**20
ACCELERATOR_GROUP_BYTES = 512 * 2**20

Result = tuple[Tensor, tuple[Tensor, ...]]


class FusedLinearKTOFunction(torch.autograd.Function):
    """Returns the loss and six sums: of the chosen and the rejected rows' log-probabilities, logits and rewards.

    `_input` is (rows, positions, width), and `target` (rows, positions), already shifted. `kl` is one number, or one
    per row. `compiled` and `chunk_size` change nothing: there is no compiler, and chunks follow the labels.
    """

    @staticmethod
    def forward(
        ctx: Any,
        _input: Tensor,
        weight: Tensor,
        target: Tensor,
        preference_labels: Tensor,
        bias: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        kl: Tensor | float | None = None,
        ignore_index: int = -100,
        beta: float = 0.1,
        compiled: bool = True,
        use_ref_model: bool = True,
        average_log_prob: bool = False,
        chunk_size: int = 1,
    ) -> Result:
        _check_shapes(_input, target, preference_labels, kl)
        if use_ref_model and (ref_input is None or ref_weight is None):
            raise ValueError("use_ref_model needs ref_input and ref_weight. Pass them, or set it to False.")
        needed = (*ctx.needs_input_grad, False)
        device, dtype, rows = _input.device, compute_dtype(_input), len(target)
        chosen = preference_labels.to(device, torch.bool)
        labelled = target != ignore_index
        hidden, labels, counts = _input[labelled].to(dtype), target[labelled], labelled.sum(1)
        if ((labels < 0) | (labels >= len(weight))).any():
            raise ValueError(f"target holds a label that is neither ignore_index nor in 0 to {len(weight) - 1}.")
        divisor = counts.clamp(min=1) if average_log_prob else torch.ones_like(counts)
        sign = torch.where(chosen, beta, -beta)
        anchor = torch.as_tensor(0.0 if kl is None else kl, device=device).float().reshape(-1).expand(rows)

        d_hidden, d_weight, d_bias = map(zero_gradient, (hidden, weight, bias), (needed[0], needed[1], needed[4]))
        differentiates = any(gradient is not None for gradient in (d_hidden, d_weight, d_bias))
        budget = max(CPU_GROUP_BYTES if device.type == "cpu" else ACCELERATOR_GROUP_BYTES, 4 * weight.numel() // 16)
        logps, log_ratios, losses = torch.zeros(3, rows, device=device, dtype=torch.float32)
        form = choose_head(device, dtype).form
        with torch.autocast(device.type, enabled=False):
            reference = torch.zeros_like(labels, dtype=torch.float32)
            if use_ref_model and ref_input is not None and ref_weight is not None:
                reference = form(ref_input[labelled].to(dtype), ref_weight, ref_bias, labels).forward()[0]
            for group, tokens in _groups(counts.tolist(), budget // (4 * len(weight))):
                head = form(hidden[tokens], weight, bias, labels[tokens])
                token_logps, softmax = head.forward(budget if differentiates else 0)
                logps[group] = _row_sums(token_logps, labelled[group]) / divisor[group]
                log_ratios[group] = _row_sums(token_logps - reference[tokens], labelled[group]) / divisor[group]
                gain = sign[group] * (log_ratios[group] - anchor[group])
                losses[group] = torch.sigmoid(-gain)
                if differentiates:
                    slope = -sign[group] * losses[group] * torch.sigmoid(gain) / (divisor[group] * rows)
                    own = None if d_hidden is None else d_hidden[tokens]
                    head.add_gradients(softmax, slope.repeat_interleave(counts[group]), own, d_weight, d_bias)
            logit_sums = _logit_sums(_input, weight, bias)

        d_input = None
        if d_hidden is not None:
            d_input = torch.zeros_like(_input).index_put_((labelled,), d_hidden.to(_input.dtype))
        ctx.save_for_backward(d_input, d_weight, d_bias)
        sums = [
            (values * members).sum()
            for values in (logps, logit_sums, beta * log_ratios)
            for members in (chosen, ~chosen)
        ]
        return losses.mean(), tuple(sums)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *unused: Any) -> tuple[Tensor | None, ...]:
        # A factor of 1 is the usual case, and skipping it saves a copy of the weight's gradient.
        is_one = bool(upstream == 1)
        d_input, d_weight, d_bias = (
            saved if saved is None or is_one else saved * upstream for saved in ctx.saved_tensors
        )
        return d_input, d_weight, None, None, d_bias, *[None] * 10


def fused_linear_kto(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    preference_labels: Tensor | None,
    bias: Tensor | None = None,
    ref_input: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
    kl: Tensor | float | None = None,
    ignore_index: int = -100,
    beta: float = 0.1,
    compiled: bool = True,
    use_ref_model: bool = True,
    average_log_prob: bool = False,
    chunk_size: int = 1,
) -> Result:
    """`FusedLinearKTOFunction.apply`, which also takes keywords, and computes no gradient under `no_grad`."""
    if not torch.is_grad_enabled():
        _input, weight, bias = _input.detach(), weight.detach(), None if bias is None else bias.detach()
    tensors = _input, weight, target, preference_labels, bias, ref_input, ref_weight, ref_bias, kl
    return FusedLinearKTOFunction.apply(
        *tensors, ignore_index, beta, compiled, use_ref_model, average_log_prob, chunk_size
    )


class FusedLinearKTOLoss(nn.Module):
    """As in Liger, `use_ref_model` is off by default here, and the reference's tensors are then not used."""

    def __init__(
        self,
        ignore_index: int = -100,
        beta: float = 0.1,
        compiled: bool = True,
        use_ref_model: bool = False,
        average_log_prob: bool = False,
        chunk_size: int = 1,
    ) -> None:
        super().__init__()
        self.ignore_index, self.beta, self.compiled = ignore_index, beta, compiled
        self.use_ref_model, self.average_log_prob, self.chunk_size = use_ref_model, average_log_prob, chunk_size

    def forward(
        self,
        _input: Tensor,
        lin_weight: Tensor,
        target: Tensor,
        bias: Tensor | None = None,
        preference_labels: Tensor | None = None,
        ref_input: Tensor | None = None,
        ref_weight: Tensor | None = None,
        ref_bias: Tensor | None = None,
        kl: Tensor | float | None = None,
    ) -> Result:
        tensors = _input, lin_weight, target, preference_labels, bias, ref_input, ref_weight, ref_bias, kl
        options = self.ignore_index, self.beta, self.compiled, self.use_ref_model, self.average_log_prob
        return fused_linear_kto(*tensors, *options, self.chunk_size)


def _check_shapes(hidden: Tensor, target: Tensor, preference_labels: Tensor | None, kl: Tensor | float | None) -> None:
    if hidden.ndim != 3 or hidden.shape[:2] != target.shape:
        raise ValueError(
            "_input should be (rows, positions, width) and target (rows, positions), "
            f"got {tuple(hidden.shape)} and {tuple(target.shape)}."
        )
    if preference_labels is None or preference_labels.shape != (len(target),):
        raise ValueError(f"preference_labels should hold one truth value for each of the {len(target)} rows.")
    if isinstance(kl, Tensor) and kl.numel() not in (1, len(target)):
        raise ValueError(f"kl should be one number or one for each of the {len(target)} rows, got {kl.numel()}.")


def _groups(counts: Sequence[int], most_tokens: int) -> Iterator[tuple[slice, slice]]:
    """Runs of rows, and their labelled tokens. A row with more than `most_tokens` goes alone."""
    first_row = first_token = end = 0
    for row, count in enumerate(counts):
        if end > first_token and end + count - first_token > most_tokens:
            yield slice(first_row, row), slice(first_token, end)
            first_row, first_token = row, end
        end += count
    yield slice(first_row, len(counts)), slice(first_token, end)


def _row_sums(values: Tensor, labelled: Tensor) -> Tensor:
    return values.new_zeros(labelled.shape).masked_scatter_(labelled, values).sum(1)


def _logit_sums(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each row's logits, added up over all positions and the vocabulary. The sums commute with the product."""
    sums = hidden.sum(1, dtype=torch.float32) @ weight.sum(0, dtype=torch.float32)
    return sums if bias is None else sums + hidden.shape[1] * bias.sum(dtype=torch.float32)
