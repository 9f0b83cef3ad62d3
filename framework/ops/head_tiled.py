"""The language-model head in plain torch, for any device.

The (tokens, vocabulary) logits are computed one tile at a time, and an online softmax combines the tiles. In this
file, `rows` is a tile's slice of the tokens and `columns` its slice of the vocabulary.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

# A tile is (tokens, vocabulary entries). On a CPU it should stay in the cache. On an accelerator it should be large,
# so that few kernels are launched.
CPU_TILE = (1024, 1024)
ACCELERATOR_TILE = (4096, 16384)
# These are the fp32 gradients of the hidden states, the weight and the bias. One that is not needed is None.
Gradients = tuple[Tensor | None, ...]


@dataclass(frozen=True)
class VocabularyPart:
    """Describes this rank's shard of a vocabulary that is split across ranks.

    Attributes:
        first: The id of the first token in this rank's shard.
        widest: The size of the largest shard on any rank.
        group: The process group whose ranks hold the shards.
    """

    first: int
    widest: int
    group: dist.ProcessGroup


@dataclass(frozen=True)
class SoftmaxState:
    """Holds what the forward pass leaves for the backward pass.

    A token's softmax denominator is `sum_exp * exp(max_logit)`. Storing the two factors separately loses no precision
    when the logits are large.

    Attributes:
        max_logit: (tokens, 1) Each token's largest logit.
        sum_exp: (tokens, 1) The sum of `exp(logit - max_logit)` over the vocabulary.
        kept: By tile index, the tensors that save computing that tile's logits again. The backward pass removes and
            overwrites them.
    """

    max_logit: Tensor
    sum_exp: Tensor
    kept: dict[int, tuple[Tensor, ...]]


@dataclass(frozen=True)
class TiledHead:
    """Computes the log-probabilities of labels, and their gradients, without holding all logits.

    Call it outside autograd and autocast. Matrix products run in the dtype of `hidden`, and the softmax in fp32. A
    subclass for another device overrides `local_softmax`, `add_local_gradients` and `bytes_per_kept_logit`.

    Attributes:
        hidden: (tokens, width) The hidden states.
        weight: (vocabulary, width) The head's weight, or with a `part` this rank's shard of it.
        bias: (vocabulary,) The head's bias, sharded like the weight.
        labels: (tokens,) The token ids to score, counted in the full vocabulary.
        scale: The factor on the logits.
        softcap: If given, the scaled logits become `softcap * tanh(logits / softcap)`.
        part: This rank's shard, if the vocabulary is split across ranks.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    scale: float = 1.0
    softcap: float | None = None
    part: VocabularyPart | None = None

    def forward(self, kept_bytes: int = 0) -> tuple[Tensor, SoftmaxState]:
        """Return the labels' log-probabilities (tokens,), and a state that keeps up to `kept_bytes` of logits."""
        label_logits, softmax = self.local_softmax(kept_bytes)
        if self.part is not None:
            label_logits, softmax = _combine_across_ranks(label_logits, softmax, self.part.group)
        logps = label_logits - softmax.max_logit - softmax.sum_exp.log()
        return logps[:, 0], softmax

    def add_gradients(
        self,
        softmax: SoftmaxState,
        upstream: Tensor,
        d_hidden: Tensor | None,
        d_weight: Tensor | None,
        d_bias: Tensor | None,
    ) -> None:
        """Run the backward pass, adding each gradient to its fp32 buffer. A buffer that is None is skipped.

        Args:
            softmax: The state that `forward` returned.
            upstream: (tokens,) The gradient of the loss with respect to the log-probabilities.
            d_hidden: (tokens, width) With a `part`, it must start as zeros, since it is summed across the ranks.
            d_weight: (vocabulary, width)
            d_bias: (vocabulary,)
        """
        self.add_local_gradients(softmax, upstream, (d_hidden, d_weight, d_bias))
        if self.part is not None and d_hidden is not None:
            dist.all_reduce(d_hidden, group=self.part.group)

    @staticmethod
    def bytes_per_kept_logit(hidden: Tensor) -> int:
        return torch.float32.itemsize

    @property
    def vocabulary_offset(self) -> int:
        """Return the token id that the first row of `weight` belongs to."""
        return self.part.first if self.part else 0

    def local_softmax(self, kept_bytes: int) -> tuple[Tensor, SoftmaxState]:
        """Return each label's logit (tokens, 1), and the softmax over this rank's shard of the vocabulary.

        A label outside the shard gets NaN as its logit.
        """
        label_logits = self.hidden.new_full((len(self.hidden), 1), torch.nan, dtype=torch.float32)
        max_logit = torch.full_like(label_logits, -torch.inf)
        sum_exp = torch.zeros_like(label_logits)
        kept: dict[int, tuple[Tensor, ...]] = {}
        for index, (rows, columns, weights) in enumerate(self._tiles()):
            logits = self._logits(rows, columns, weights)
            label_column, in_tile = self._locate_labels(rows, columns, len(weights))
            label_logits[rows] = torch.where(in_tile, logits.gather(1, label_column), label_logits[rows])

            running_max = torch.maximum(max_logit[rows], logits.amax(1, keepdim=True))
            # A soft cap's derivative needs the logits themselves. Without one, their exponentials overwrite them.
            exps = logits if self.softcap is None else logits.clone()
            exps.sub_(running_max).exp_()
            sum_exp[rows] = sum_exp[rows] * (max_logit[rows] - running_max).exp_() + exps.sum(1, keepdim=True)
            max_logit[rows] = running_max

            kept_bytes -= exps.nbytes
            if kept_bytes >= 0:
                kept[index] = (exps, running_max) if self.softcap is None else (logits,)
        return label_logits, SoftmaxState(max_logit, sum_exp, kept)

    def add_local_gradients(self, softmax: SoftmaxState, upstream: Tensor, gradients: Gradients) -> None:
        """Do the work of `add_gradients` for this rank's shard of the vocabulary, without communication."""
        factor = self.scale * upstream[:, None]
        for index, (rows, columns, weights) in enumerate(self._tiles()):
            kept = softmax.kept.pop(index, None)
            cap_derivative = None
            if kept is not None and self.softcap is None:
                exps, shift = kept
            else:
                logits = self._logits(rows, columns, weights) if kept is None else kept[0]
                if self.softcap is not None:
                    cap_derivative = 1 - (logits / self.softcap).square_()
                shift = softmax.max_logit[rows]
                exps = logits.sub_(shift).exp_()

            # The gradient is `factor * (one_hot(label) - softmax)`, where `exps` is `exp(logits - shift)`.
            label_column, in_tile = self._locate_labels(rows, columns, len(weights))
            d_logits = exps.mul_((shift - softmax.max_logit[rows]).exp_() / softmax.sum_exp[rows] * -factor[rows])
            d_logits.scatter_add_(1, label_column, in_tile * factor[rows])
            if cap_derivative is not None:
                d_logits.mul_(cap_derivative)
            add_tile_gradients(gradients, d_logits, self.hidden, weights, rows, columns)

    def _tiles(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield each tile's slice of the tokens, its slice of the vocabulary, and that slice of the weight."""
        height, width = CPU_TILE if self.hidden.device.type == "cpu" else ACCELERATOR_TILE
        for left in range(0, len(self.weight), width):
            columns = slice(left, left + width)
            weights = self.weight[columns].to(self.hidden.dtype)
            for top in range(0, len(self.hidden), height):
                yield slice(top, top + height), columns, weights

    def _logits(self, rows: slice, columns: slice, weights: Tensor) -> Tensor:
        logits = (self.hidden[rows] @ weights.T).float()
        if self.bias is not None:
            logits.add_(self.bias[columns])
        return scale_and_cap_(logits, self.scale, self.softcap)

    def _locate_labels(self, rows: slice, columns: slice, width: int) -> tuple[Tensor, Tensor]:
        """Return each label's column, clamped into the tile, and whether the label is in it. Both are (rows, 1)."""
        offset = self.labels[rows, None] - (columns.start + self.vocabulary_offset)
        column = offset.clamp(0, width - 1)
        return column, column == offset


def _combine_across_ranks(
    label_logits: Tensor, softmax: SoftmaxState, group: dist.ProcessGroup
) -> tuple[Tensor, SoftmaxState]:
    local = torch.stack([label_logits, softmax.max_logit, softmax.sum_exp])
    gathered = [torch.empty_like(local) for _ in range(group.size())]
    dist.all_gather(gathered, local, group)
    rank_label_logits, rank_maxima, rank_sums = torch.stack(gathered, dim=1)  # Each is (ranks, tokens, 1).
    max_logit = rank_maxima.amax(0)
    sum_exp = (rank_sums * (rank_maxima - max_logit).exp()).sum(0)
    # Only the rank whose shard holds a label has a logit for it. The others have NaN.
    return rank_label_logits.nanmean(0), SoftmaxState(max_logit, sum_exp, softmax.kept)


def scale_and_cap_(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    """Turn `logits` in place into `softcap * tanh(scale * logits / softcap)`, or without a cap only scale them."""
    if softcap is not None:
        return logits.mul_(scale / softcap).tanh_().mul_(softcap)
    return logits if scale == 1 else logits.mul_(scale)


def add_tile_gradients(
    gradients: Gradients, d_logits: Tensor, hidden: Tensor, weights: Tensor, rows: slice, columns: slice = slice(None)
) -> None:
    """Run the backward pass of one tile of the linear layer, and add its results to `gradients`.

    Args:
        gradients: The buffers for all tokens and all of this rank's vocabulary.
        d_logits: (rows, columns) The gradient of the tile's `hidden @ weights.T + bias`.
        hidden: (tokens, width) The hidden states of all tokens.
        weights: (columns, width) The tile's part of the weight, in the dtype of `hidden`.
        rows: The tile's tokens.
        columns: The tile's part of the vocabulary.
    """
    d_hidden, d_weight, d_bias = gradients
    if d_bias is not None:
        d_bias[columns].add_(d_logits.sum(0, dtype=torch.float32))
    d_logits = d_logits.to(hidden.dtype)
    if d_hidden is not None:
        _add_product(d_hidden[rows], d_logits, weights)
    if d_weight is not None:
        _add_product(d_weight[columns], d_logits.T, hidden[rows])


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to the fp32 matrix `total` in place. The two factors may be in half precision."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif _adds_into_fp32(total.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)


@functools.cache
def _adds_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the device can add a half-precision product straight into fp32, which saves a memory pass."""
    total = torch.ones(8, 8, device=device)
    ones = torch.ones(8, 8, device=device, dtype=dtype)
    try:
        torch.addmm(total, ones, ones, out_dtype=total.dtype, out=total)
    except RuntimeError:
        return False
    return bool((total == 9).all())
