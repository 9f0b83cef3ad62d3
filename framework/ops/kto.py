"""Fuses a linear head and the KTO loss into one operation, with the interface of Liger Kernel."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from framework.core.runtime.device import compute_dtype
from framework.ops.autograd import Context
from framework.ops.head import choose_head, gradient_buffer

# A row's gradient depends only on its own logits, so the forward pass differentiates one group of rows at a time,
# while their logits are in memory. A group's logits may take this many bytes, or 1/16 of the weight's gradient if that
# is more. A single row that needs more has its remaining logits recomputed.
CPU_GROUP_BYTES = 8 * 2**20
ACCELERATOR_GROUP_BYTES = 512 * 2**20

Result = tuple[Tensor, tuple[Tensor, ...]]


class FusedLinearKTOFunction(torch.autograd.Function):
    """Computes the fused KTO loss, and its gradients in the same pass. `fused_linear_kto` describes the arguments."""

    @staticmethod
    def forward(
        ctx: Context[None],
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
        device = _input.device
        dtype = compute_dtype(_input)
        num_rows = len(target)
        chosen = preference_labels.to(device, torch.bool)

        # Only the labelled positions go through the head. They are flattened to (tokens, ...), row after row.
        labelled = target != ignore_index
        hidden = _input[labelled].to(dtype)
        labels = target[labelled]
        label_counts = labelled.sum(1)
        if ((labels < 0) | (labels >= len(weight))).any():
            raise ValueError(f"target holds a label that is neither ignore_index nor in 0 to {len(weight) - 1}.")
        divisor = label_counts.clamp(min=1) if average_log_prob else torch.ones_like(label_counts)
        signed_beta = torch.where(chosen, beta, -beta)
        row_kl = torch.as_tensor(0.0 if kl is None else kl, device=device).float().reshape(-1).expand(num_rows)

        needs_grad = (*ctx.needs_input_grad, False)  # It has no entry for `bias` if the caller left that out.
        d_hidden = gradient_buffer(hidden, needs_grad[0])
        d_weight = gradient_buffer(weight, needs_grad[1])
        d_bias = gradient_buffer(bias, needs_grad[4])
        any_gradient = any(gradient is not None for gradient in (d_hidden, d_weight, d_bias))

        least_bytes = CPU_GROUP_BYTES if device.type == "cpu" else ACCELERATOR_GROUP_BYTES
        group_bytes = max(least_bytes, torch.float32.itemsize * weight.numel() // 16)
        max_group_tokens = group_bytes // (torch.float32.itemsize * len(weight))
        logps, log_ratios, losses = torch.zeros(3, num_rows, device=device, dtype=torch.float32)
        head_class = choose_head(device, dtype).implementation
        with torch.autocast(device.type, enabled=False):
            ref_logps = torch.zeros_like(labels, dtype=torch.float32)
            if use_ref_model and ref_input is not None and ref_weight is not None:
                ref_logps = head_class(ref_input[labelled].to(dtype), ref_weight, ref_bias, labels).forward()[0]
            for rows, tokens in _group_rows(label_counts.tolist(), max_group_tokens):
                head = head_class(hidden[tokens], weight, bias, labels[tokens])
                token_logps, softmax = head.forward(group_bytes if any_gradient else 0)
                logps[rows] = _row_sums(token_logps, labelled[rows]) / divisor[rows]
                log_ratios[rows] = _row_sums(token_logps - ref_logps[tokens], labelled[rows]) / divisor[rows]
                gain = signed_beta[rows] * (log_ratios[rows] - row_kl[rows])
                losses[rows] = torch.sigmoid(-gain)
                if any_gradient:
                    # This is the mean loss's derivative by a token's log-probability. A row's tokens all share it.
                    d_logp = -signed_beta[rows] * losses[rows] * torch.sigmoid(gain) / (divisor[rows] * num_rows)
                    upstream = d_logp.repeat_interleave(label_counts[rows])
                    group_d_hidden = None if d_hidden is None else d_hidden[tokens]
                    head.add_gradients(softmax, upstream, group_d_hidden, d_weight, d_bias)
            logit_sums = _logit_sums(_input, weight, bias)

        d_input = None
        if d_hidden is not None:
            d_input = torch.zeros_like(_input).index_put_((labelled,), d_hidden.to(_input.dtype))
        ctx.save_for_backward(d_input, d_weight, d_bias)
        sums = []
        for values in (logps, logit_sums, beta * log_ratios):
            sums += [(values * chosen).sum(), (values * ~chosen).sum()]
        return losses.mean(), tuple(sums)

    @staticmethod
    def backward(ctx: Context[None], upstream: Tensor, *unused: object) -> tuple[Tensor | None, ...]:
        gradients: Sequence[Tensor | None] = ctx.saved_tensors
        # A factor of 1 is the usual case, and skipping it saves a copy of the weight's gradient.
        if upstream != 1:
            gradients = [None if gradient is None else gradient * upstream for gradient in gradients]
        d_input, d_weight, d_bias = gradients
        # The ten arguments after `bias` have no gradient.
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
    """Apply a linear head and compute the KTO loss, without holding all logits.

    A row's loss is `sigmoid(-beta * (log_ratio - kl))` if it is desirable, and `sigmoid(beta * (log_ratio - kl))` if
    not. Unlike `FusedLinearKTOFunction.apply`, this takes keywords, and computes no gradient under `no_grad`.

    Args:
        _input: (rows, positions, width) The policy's hidden states.
        weight: (vocabulary, width) The weight of the policy's head.
        target: (rows, positions) The label that each position predicts, so already shifted.
        preference_labels: (rows,) True for a desirable (chosen) row, and False for an undesirable (rejected) one.
        bias: (vocabulary,) The bias of the policy's head.
        ref_input: (rows, positions, width) The reference model's hidden states.
        ref_weight: (vocabulary, width) The weight of the reference model's head.
        ref_bias: (vocabulary,) The bias of the reference model's head.
        kl: The KL estimate, as one number or as (rows,). None means 0.
        ignore_index: The value in `target` of positions that have no label.
        beta: The factor that turns a log-ratio into a reward.
        compiled: It is ignored, since nothing is compiled.
        use_ref_model: Whether to subtract the reference model's log-probabilities.
        average_log_prob: Whether a row's log-probability is the mean over its labels instead of their sum.
        chunk_size: It is ignored, since rows are grouped by their number of labels.

    Returns:
        The mean loss over the rows, and a tuple of six sums: the chosen and the rejected rows' log-probabilities, the
        chosen and the rejected rows' logits, and the chosen and the rejected rows' rewards. All are scalars.
    """
    if not torch.is_grad_enabled():
        _input = _input.detach()
        weight = weight.detach()
        if bias is not None:
            bias = bias.detach()
    return FusedLinearKTOFunction.apply(
        _input,
        weight,
        target,
        preference_labels,
        bias,
        ref_input,
        ref_weight,
        ref_bias,
        kl,
        ignore_index,
        beta,
        compiled,
        use_ref_model,
        average_log_prob,
        chunk_size,
    )


class FusedLinearKTOLoss(nn.Module):
    """Wraps `fused_linear_kto` in a module. That function describes the arguments and the result.

    As in Liger, `use_ref_model` is off by default here, and the reference model's tensors are then ignored.
    """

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
        self.ignore_index = ignore_index
        self.beta = beta
        self.compiled = compiled
        self.use_ref_model = use_ref_model
        self.average_log_prob = average_log_prob
        self.chunk_size = chunk_size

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
        """Return the loss and six sums. As in Liger, `bias` comes before `preference_labels` here."""
        return fused_linear_kto(
            _input,
            lin_weight,
            target,
            preference_labels,
            bias,
            ref_input,
            ref_weight,
            ref_bias,
            kl,
            self.ignore_index,
            self.beta,
            self.compiled,
            self.use_ref_model,
            self.average_log_prob,
            self.chunk_size,
        )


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


def _group_rows(counts: Sequence[int], max_tokens: int) -> Iterator[tuple[slice, slice]]:
    """Yield each group's slice of the rows and of the labelled tokens. A row over `max_tokens` is not split."""
    first_row = first_token = end = 0
    for row, count in enumerate(counts):
        if end > first_token and end + count - first_token > max_tokens:
            yield slice(first_row, row), slice(first_token, end)
            first_row = row
            first_token = end
        end += count
    yield slice(first_row, len(counts)), slice(first_token, end)


def _row_sums(values: Tensor, labelled: Tensor) -> Tensor:
    """Sum `values` (tokens,) into (rows,), given the mask `labelled` (rows, positions) that selected the tokens."""
    return values.new_zeros(labelled.shape).masked_scatter_(labelled, values).sum(1)


def _logit_sums(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return (rows,) the sum of each row's logits. Summing both factors first avoids computing any logit."""
    sums = hidden.sum(1, dtype=torch.float32) @ weight.sum(0, dtype=torch.float32)
    return sums if bias is None else sums + hidden.shape[1] * bias.sum(dtype=torch.float32)
