"""The divergence between a student's and a teacher's next-token distributions, for a tile of tokens at a time.

Both models' logits are made from their hidden states, used and dropped. The backward pass needs none of them kept.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from framework.core.runtime.device import compute_dtype
from framework.ops.autograd import Context
from framework.ops.head import gradient_buffer, scaled_to
from framework.ops.head_tiled import Gradients, VocabularyPart, add_tile_gradients, scale_and_cap_

# The logits in one tile. A tile takes about six fp32 tensors of this size.
CPU_TILE = 2**23
ACCELERATOR_TILE = 2**26
# This stands for the logarithm of 0, which would give NaN in a difference.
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
        """Return the token ids that the rows of `weight` belong to."""
        first = self.part.first if self.part else 0
        return slice(first, first + len(self.weight))

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the (tokens, size) logits of `hidden` (tokens, width), in fp32."""
        logits = (hidden.to(self.weight.dtype) @ self.weight.T).float()
        if self.bias is not None:
            logits += self.bias
        if self.part is not None:
            logits = F.pad(logits, (self.columns.start, self.size - self.columns.stop))
            dist.all_reduce(logits, group=self.part.group)
        return scale_and_cap_(logits, self.scale, self.softcap)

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

    def _logprobs(self, logits: Tensor) -> Tensor:
        logits = logits[:, : self.vocabulary]
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)

    def top_tokens(self, hidden: Tensor, count: int) -> Tensor:
        """Return the teacher's `count` likeliest ids, their log-probabilities and that of the rest, side by side."""
        assert self.teacher is not None
        parts = []
        for rows in self.teacher.tiles(len(hidden)):
            logq = self._logprobs(self.teacher.logits(hidden[rows]))
            top, ids = logq.topk(count)
            parts.append(torch.cat([ids.float(), top, _rest(logq, ids)[1]], 1))
        return torch.cat(parts)

    def of_tile(self, logits: Tensor, targets: Tensor, needs_gradient: bool) -> tuple[Tensor, Tensor | None]:
        """Return each token's divergence and, times the temperature, its gradient in the student's `logits`."""
        logp = self._logprobs(logits)
        if self.teacher is not None:
            values, slopes = self._terms(logp, self._logprobs(self.teacher.logits(targets)))
        else:  # All other tokens count as one, and share its slope by their probabilities.
            count = targets.shape[1] // 2
            ids = targets[:, :count].long()
            others, rest = _rest(logp, ids)
            values, merged = self._terms(torch.cat([logp.gather(1, ids), rest], 1), targets[:, count:])
            slopes = others.sub_(rest).exp_().mul_(merged[:, -1:]).scatter_(1, ids, merged[:, :-1])
        if not needs_gradient:
            return values, None
        return values, slopes.addcmul_(logp.exp_(), -slopes.sum(1, keepdim=True))

    def _terms(self, logp: Tensor, logq: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's divergence, and its derivative by each of the student's log-probabilities `logp`.

        The derivative may be off by a multiple of the student's probabilities, which the softmax's backward removes.
        """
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
    hidden: Tensor,
    student: OutputLayer,
    labels: Tensor,
    targets: Tensor,
    divergence: Divergence,
    direction: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the divergence at each label and, without a gradient, the student's log-probability of that label.

    Args:
        hidden: (tokens, width) The student's hidden states.
        student: The student's output layer.
        labels: (tokens,) Token ids.
        targets: (tokens, ...) The teacher's hidden states, or its top tokens.
        divergence: What is measured.
        direction: As for `label_logprobs`. With it, no logit is computed twice.
    """
    hidden = hidden.to(compute_dtype(hidden))
    with torch.autocast(hidden.device.type, enabled=False):
        direction = direction.float() if direction is not None and torch.is_grad_enabled() else None
        return _Tiled.apply(hidden, student.weight, student.bias, student, labels, targets, divergence, direction)


# The forward pass leaves a function that runs the tiles again, `direction`, and the gradients for that direction.
_Carried = tuple[partial[tuple[Tensor, Tensor, Gradients]], Tensor | None, Gradients]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[_Carried],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        student: OutputLayer,
        labels: Tensor,
        targets: Tensor,
        divergence: Divergence,
        direction: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight, bias)
        run = partial(_run, student, labels, targets, divergence, ctx.needs_input_grad)
        values, logps, gradients = run(hidden, weight, bias, direction)
        ctx.carried = run, direction, gradients
        ctx.mark_non_differentiable(logps)
        return values, logps

    @staticmethod
    def backward(ctx: Context[_Carried], upstream: Tensor, unused: Tensor) -> Gradients:
        run, direction, gradients = ctx.carried
        if direction is not None:
            del ctx.carried  # The gradients are scaled in place, so they can be used only once.
            return *scaled_to(gradients, direction, upstream), None, None, None, None, None
        with torch.autocast(upstream.device.type, enabled=False):
            return *run(*ctx.saved_tensors, upstream)[2], None, None, None, None, None


def _run(
    student: OutputLayer,
    labels: Tensor,
    targets: Tensor,
    divergence: Divergence,
    are_needed: tuple[bool, ...],
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    upstream: Tensor | None,
) -> tuple[Tensor, Tensor, Gradients]:
    """Return the divergences, the labels' log-probabilities and, given `upstream`, the gradients of its tensors."""
    student = replace(student, weight=weight.to(hidden.dtype), bias=bias)
    wanted = [needed and upstream is not None for needed in are_needed]
    d_hidden, d_weight, d_bias = map(gradient_buffer, (hidden, weight, bias), wanted)
    values, logps = hidden.new_empty(2, len(hidden), dtype=torch.float32).unbind()
    for rows in student.tiles(len(hidden)):
        logits = student.logits(hidden[rows])
        logps[rows] = logits.gather(1, labels[rows, None])[:, 0] - logits.logsumexp(1)
        values[rows], d_logits = divergence.of_tile(logits, targets[rows], upstream is not None)
        if d_logits is None or upstream is None:
            continue
        d_logits *= upstream[rows, None] * (student.scale / divergence.temperature)
        if divergence.vocabulary < student.size:
            d_logits = F.pad(d_logits, (0, student.size - divergence.vocabulary))
        if student.softcap is not None:
            d_logits *= 1 - logits.div_(student.softcap).square_()
        add_tile_gradients((d_hidden, d_weight, d_bias), d_logits[:, student.columns], hidden, student.weight, rows)
        del d_logits  # The next tile needs its memory.
    if d_hidden is not None and student.part is not None:
        dist.all_reduce(d_hidden, group=student.part.group)
    return values.clone(), logps.clone(), (d_hidden, d_weight, d_bias)
