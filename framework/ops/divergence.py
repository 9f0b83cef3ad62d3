"""The divergence between a student's and a teacher's next-token distributions, for a tile of tokens at a time.

Both models' logits are made from their hidden states, used and dropped. The backward pass needs none of them kept.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from framework.core.runtime.device import compute_dtype
from framework.ops.head import gradient_buffer, scaled_to
from framework.ops.head_tiled import VocabularyPart, add_product

# The logits in one tile. A tile takes about six fp32 tensors of this size.
CPU_TILE, ACCELERATOR_TILE = 2**23, 2**26
_NO_MASS = -1e4


@dataclass(frozen=True)
class OutputLayer:
    """Gives the logits `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)` over a vocabulary of `size`.

    With a `part`, `weight` and `bias` are this rank's shard, and every rank gets all logits.
    """

    weight: Tensor
    bias: Tensor | None
    size: int
    scale: float = 1.0
    softcap: float | None = None
    part: VocabularyPart | None = None

    @property
    def columns(self) -> slice:
        first = self.part.first if self.part else 0
        return slice(first, first + len(self.weight))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = (hidden.to(self.weight.dtype) @ self.weight.T).float()
        if self.bias is not None:
            logits += self.bias
        if self.part is not None:
            logits = F.pad(logits, (self.columns.start, self.size - self.columns.stop))
            dist.all_reduce(logits, group=self.part.group)
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def tiles(self, tokens: int) -> list[slice]:
        height = max(1, (CPU_TILE if self.weight.device.type == "cpu" else ACCELERATOR_TILE) // self.size)
        return [slice(start, start + height) for start in range(0, tokens, height)]


@dataclass(frozen=True)
class Divergence:
    """The generalized Jensen-Shannon divergence, between distributions over the first `vocabulary` tokens.

    Attributes:
        beta: 0 is KL(teacher, student), 1 is KL(student, teacher), and any other is the teacher's share of a mixture.
        temperature: What both models' logits are divided by.
        vocabulary: The number of tokens that both models have.
        teacher: The teacher's output layer. Without one, the targets are what `top_tokens` returned.
    """

    beta: float
    temperature: float
    vocabulary: int
    teacher: OutputLayer | None = None

    def logprobs(self, logits: Tensor) -> Tensor:
        logits = logits[:, : self.vocabulary]
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)

    def top_tokens(self, hidden: Tensor, count: int) -> Tensor:
        """Return the teacher's `count` likeliest ids, their log-probabilities and that of the rest, side by side."""
        assert self.teacher is not None
        parts = []
        for rows in self.teacher.tiles(len(hidden)):
            logq = self.logprobs(self.teacher.logits(hidden[rows]))
            top, ids = logq.topk(count)
            parts.append(torch.cat([ids.float(), top, _rest(logq, ids)[1]], 1))
        return torch.cat(parts)

    def of_tile(self, logits: Tensor, targets: Tensor, needs_gradient: bool) -> tuple[Tensor, Tensor | None]:
        """Return each token's divergence and, times the temperature, its gradient in the student's `logits`."""
        logp = self.logprobs(logits)
        if self.teacher is not None:
            values, slopes = self._terms(logp, self.logprobs(self.teacher.logits(targets)))
        else:  # All other tokens count as one, and share its slope by their probabilities.
            count = targets.shape[1] // 2
            others, rest = _rest(logp, ids := targets[:, :count].long())
            values, merged = self._terms(torch.cat([logp.gather(1, ids), rest], 1), targets[:, count:])
            slopes = others.sub_(rest).exp_().mul_(merged[:, -1:]).scatter_(1, ids, merged[:, :-1])
        return values, slopes.addcmul_(logp.exp_(), -slopes.sum(1, keepdim=True)) if needs_gradient else None

    def _terms(self, logp: Tensor, logq: Tensor) -> tuple[Tensor, Tensor]:
        """Return the divergence, and its derivative in each of `logp`, but for a multiple of the probabilities."""
        if self.beta == 0:
            q = logq.exp()
            return (logq - logp).mul_(q).sum(1), q.neg_()
        if self.beta == 1:
            slopes = (logp - logq).mul_(logp.exp())
            return slopes.sum(1), slopes
        logm = (logp + math.log1p(-self.beta)).logaddexp(logq + math.log(self.beta))
        slopes = (logp - logm).mul_(logp.exp()).mul_(1 - self.beta)
        return slopes.sum(1) - self.beta * logm.sub_(logq).mul_(logq.exp()).sum(1), slopes


def _rest(logps: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return `logps` without those at `ids`, and the logarithm of the probability that is left."""
    others = logps.scatter(1, ids, -torch.inf)
    return others, others.logsumexp(1, keepdim=True).clamp(min=_NO_MASS)


def label_divergences(
    hidden: Tensor, student: OutputLayer, labels: Tensor, targets: Tensor, how: Divergence, direction: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the divergence at each label and, without a gradient, the student's log-probability of that label.

    Args:
        hidden: (tokens, width) The student's hidden states.
        student: The student's output layer.
        labels: (tokens,) Token ids.
        targets: (tokens, ...) The teacher's hidden states, or its top tokens.
        how: The divergence.
        direction: As for `label_logprobs`. With it, no logit is computed twice.
    """
    hidden = hidden.to(compute_dtype(hidden))
    with torch.autocast(hidden.device.type, enabled=False):
        direction = direction.float() if direction is not None and torch.is_grad_enabled() else None
        return _Tiled.apply(hidden, student.weight, student.bias, student, labels, targets, how, direction)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        student: OutputLayer,
        labels: Tensor,
        targets: Tensor,
        how: Divergence,
        direction: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.run, ctx.direction = partial(_run, student, labels, targets, how, ctx.needs_input_grad), direction
        values, logps, ctx.gradients = ctx.run(hidden, weight, bias, direction)
        ctx.mark_non_differentiable(logps)
        return values, logps

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if ctx.direction is not None:
            return *scaled_to(gradients, ctx.direction, upstream), None, None, None, None, None
        with torch.autocast(upstream.device.type, enabled=False):
            return *ctx.run(*ctx.saved_tensors, upstream)[2], None, None, None, None, None


def _run(
    student: OutputLayer,
    labels: Tensor,
    targets: Tensor,
    how: Divergence,
    are_needed: tuple[bool, ...],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    upstream: Tensor | None,
) -> tuple[Tensor, Tensor, tuple[Tensor | None, ...]]:
    """Return the divergences, the labels' log-probabilities and, given `upstream`, the gradients of its tensors."""
    student = replace(student, weight=weight.to(hidden.dtype), bias=bias)
    wanted = [needed and upstream is not None for needed in are_needed]
    d_hidden, d_weight, d_bias = map(gradient_buffer, (hidden, weight, bias), wanted)
    values, logps = hidden.new_empty(2, len(hidden), dtype=torch.float32).unbind()
    for rows in student.tiles(len(hidden)):
        logits = student.logits(hidden[rows])
        logps[rows] = logits.gather(1, labels[rows, None])[:, 0] - logits.logsumexp(1)
        values[rows], d_logits = how.of_tile(logits, targets[rows], upstream is not None)
        if d_logits is None or upstream is None:
            continue
        d_logits *= upstream[rows, None] * (student.scale / how.temperature)
        if how.vocabulary < student.size:
            d_logits = F.pad(d_logits, (0, student.size - how.vocabulary))
        if student.softcap is not None:
            d_logits *= 1 - logits.div_(student.softcap).square_()
        d_logits = d_logits[:, student.columns]
        if d_bias is not None:
            d_bias += d_logits.sum(0)
        d_logits = d_logits.to(hidden.dtype)
        if d_hidden is not None:
            add_product(d_hidden[rows], d_logits, student.weight)
        if d_weight is not None:
            add_product(d_weight, d_logits.T, hidden[rows])
    if d_hidden is not None and student.part is not None:
        dist.all_reduce(d_hidden, group=student.part.group)
    return values.clone(), logps.clone(), (d_hidden, d_weight, d_bias)
