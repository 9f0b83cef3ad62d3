"""Runs an attention kernel on a token tree one piece at a time, and keeps each key and value only once.

Kernels want the keys of a sequence side by side, so each piece gathers a copy of the prefixes that it shares. Autograd
would keep all those copies, in every layer. Here they are dropped after each call, and gathered again in backward.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.runtime.device import keeping_random_state, upload
from framework.ops.attention_reference import AttentionOptions
from framework.ops.autograd import Context
from framework.ops.tree import Segment, TokenTree

# This selects some tokens of the flat row. A slice needs no copy.
Index = slice | Tensor
# A piece gathers at most this many times the tree's tokens. With 2, any batch of preference pairs is one piece.
MAX_KEY_COPIES = 2


class KeyCopies(NamedTuple):
    """Where a piece's keys hold each token of the flat row.

    Attributes:
        rows: The rows of the piece's keys, sorted by the token that they are a copy of.
        starts: Where each token's rows begin in `rows`.
    """

    rows: Tensor
    starts: Tensor


@dataclass(frozen=True)
class Piece:
    """The tokens of one kernel call. Each query is in exactly one piece, while a key may be in many.

    Attributes:
        key_copies: If this is the tree's only piece, it may say how to add up its keys' gradients in one kernel.
    """

    queries: Index
    keys: Index
    key_copies: KeyCopies | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class SegmentRun(Piece):
    """Consecutive segments, as a variable-length kernel takes them: each is a sequence whose keys are its path.

    Attributes:
        query_ends: The cumulative lengths of the segments, starting at 0.
        key_ends: The cumulative lengths of their paths, starting at 0.
        boundaries: Those two lists on the device, in int32.
    """

    query_ends: list[int]
    key_ends: list[int]
    boundaries: Tensor
    longest_segment: int
    longest_path: int
    causal: bool


P = TypeVar("P", bound=Piece, contravariant=True)


class PieceKernel(Protocol[P]):
    """Attention on one piece. `inputs` are its queries, keys and values, each of shape (tokens, heads, head size)."""

    def forward(self, inputs: Sequence[Tensor], piece: P, options: AttentionOptions) -> Sequence[Tensor]:
        """Return the output, followed by any small tensors that `backward` needs, such as the log-sum-exp."""

    def backward(
        self, gradient: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor], piece: P, options: AttentionOptions
    ) -> Sequence[Tensor]:
        """Return the gradients of `inputs`, and then that of any sinks. `saved` is what `forward` returned."""


def attend_in_pieces(
    query: Tensor, key: Tensor, value: Tensor, kernel: PieceKernel[P], pieces: Sequence[P], options: AttentionOptions
) -> Tensor:
    """Return the attention output of the whole flat row, of shape (tokens, heads, value size)."""
    return _PiecewiseAttention.apply(query, key, value, options.sinks, kernel, pieces, replace(options, sinks=None))


def as_index(tokens: np.ndarray, device: torch.device) -> Index:
    """Return `tokens` as a slice if they are consecutive, and otherwise as a tensor on the device."""
    if (np.diff(tokens) == 1).all():
        return slice(int(tokens[0]), int(tokens[-1]) + 1)
    return upload(tokens, device)


def take(tensor: Tensor, index: Index) -> Tensor:
    """Return the rows of `tensor` at `index`."""
    return tensor[index] if isinstance(index, slice) else tensor.index_select(0, index)


def segment_runs(tree: TokenTree, max_segments: int, max_keys: int) -> list[SegmentRun]:
    """Split a tree into as few runs as the kernel's limits on a call's sequences and keys allow."""
    runs: list[list[Segment]] = [[]]
    keys = 0
    for segment in tree.segments:
        if keys + len(segment.path) > max_keys or len(runs[-1]) == max_segments:
            runs.append([])
            keys = 0
        runs[-1].append(segment)
        keys += len(segment.path)
    return [segment_run(segments, tree) for segments in runs]


def key_copies(segments: Sequence[Segment], tree: TokenTree) -> KeyCopies | None:
    """Return where the paths of `segments` hold each token, or None unless they are a whole tree that shares some."""
    tokens = np.concatenate([segment.path for segment in segments])
    if len(segments) < len(tree.segments) or len(tokens) == len(tree):
        return None
    counts = np.bincount(tokens)
    return KeyCopies(
        rows=upload(tokens.argsort(kind="stable"), tree.device),
        starts=upload(counts.cumsum() - counts, tree.device),
    )


def segment_run(segments: Sequence[Segment], tree: TokenTree) -> SegmentRun:
    """Return consecutive segments as one run."""
    query_ends = list(itertools.accumulate(map(len, segments), initial=0))
    key_ends = list(itertools.accumulate((len(segment.path) for segment in segments), initial=0))
    return SegmentRun(
        queries=slice(segments[0].start, segments[-1].end),
        keys=as_index(np.concatenate([segment.path for segment in segments]), tree.device),
        query_ends=query_ends,
        key_ends=key_ends,
        boundaries=upload([query_ends, key_ends], tree.device, torch.int32),
        longest_segment=max(map(len, segments)),
        longest_path=max(len(segment.path) for segment in segments),
        causal=tree.causal,
    )


@dataclass(frozen=True)
class Recomputed(Generic[P]):
    """Makes a `PieceKernel` of any differentiable function of the same arguments, by running it again in backward."""

    attend: Callable[[Sequence[Tensor], P, AttentionOptions], Tensor]

    def forward(self, inputs: Sequence[Tensor], piece: P, options: AttentionOptions) -> Sequence[Tensor]:
        # Dropout's seed comes from the run's own generator, so that a step repeats exactly.
        seed = torch.randint(2**62, ()) if options.dropout else torch.zeros((), dtype=torch.int64)
        with _seeded(seed, inputs[0].device, options):
            return self.attend(inputs, piece, options), seed

    def backward(
        self, gradient: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor], piece: P, options: AttentionOptions
    ) -> Sequence[Tensor]:
        leaves = [tensor.detach().requires_grad_() for tensor in (*inputs, options.sinks) if tensor is not None]
        if options.sinks is not None:
            options = replace(options, sinks=leaves[3])
        with torch.enable_grad(), _seeded(saved[1], gradient.device, options):
            output = self.attend(leaves[:3], piece, options)
        return torch.autograd.grad(output, leaves, gradient)


@contextmanager
def _seeded(seed: Tensor, device: torch.device, options: AttentionOptions) -> Iterator[None]:
    """Draw dropout's masks from `seed`, and leave the device's generator as it was."""
    if not options.dropout:
        yield
        return
    with keeping_random_state(device):
        generator = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
        generator.manual_seed(int(seed))
        yield


class _PiecewiseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[tuple[PieceKernel[P], Sequence[P], AttentionOptions]],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        kernel: PieceKernel[P],
        pieces: Sequence[P],
        options: AttentionOptions,
    ) -> Tensor:
        ctx.carried = kernel, pieces, options
        output = None
        kept = []
        with torch.autocast(query.device.type, enabled=False):
            for piece in pieces:
                inputs = take(query, piece.queries), take(key, piece.keys), take(value, piece.keys)
                part, *rest = kernel.forward(inputs, piece, replace(options, sinks=sinks))
                output = _placed(output, part, piece.queries, len(query))
                kept += rest
        ctx.save_for_backward(query, key, value, sinks, output, *kept)
        assert output is not None
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Context[tuple[PieceKernel[P], Sequence[P], AttentionOptions]], gradient: Tensor
    ) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, *kept = ctx.saved_tensors
        kernel, pieces, options = ctx.carried
        options = replace(options, sinks=sinks)
        kept_per_piece = len(kept) // len(pieces)
        query_gradient = key_gradient = value_gradient = None
        sink_gradient = None if sinks is None else torch.zeros_like(sinks)
        with torch.autocast(query.device.type, enabled=False):
            for number, piece in enumerate(pieces):
                inputs = take(query, piece.queries), take(key, piece.keys), take(value, piece.keys)
                saved = take(output, piece.queries), *kept[number * kept_per_piece : (number + 1) * kept_per_piece]
                parts = kernel.backward(take(gradient, piece.queries).contiguous(), inputs, saved, piece, options)
                del inputs
                query_gradient = _placed(query_gradient, parts[0], piece.queries, len(query))
                key_gradient = _added(key_gradient, parts[1], piece, pieces, len(key))
                value_gradient = _added(value_gradient, parts[2], piece, pieces, len(key))
                if sink_gradient is not None:
                    sink_gradient += parts[3]
                del parts
        return query_gradient, key_gradient, value_gradient, sink_gradient, None, None, None


def _is_whole_row(index: Index, tokens: int) -> bool:
    return isinstance(index, slice) and index.stop - index.start == tokens


def _placed(whole: Tensor | None, part: Tensor, index: Index, tokens: int) -> Tensor:
    """Write `part` into the rows of `whole` at `index`. The first call, with None, makes that tensor."""
    if _is_whole_row(index, tokens):
        return part.contiguous()
    if whole is None:
        whole = part.new_empty(tokens, *part.shape[1:])
    whole[index] = part
    return whole


def _added(total: Tensor | None, part: Tensor, piece: Piece, pieces: Sequence[Piece], tokens: int) -> Tensor:
    """Add `part` to the rows of `total` that are the piece's keys. The sum is in fp32, as a prefix has many terms."""
    if len(pieces) == 1 and _is_whole_row(piece.keys, tokens):
        return part
    if piece.key_copies is not None:
        # This one kernel gathers each token's rows, adds them in fp32 and in a fixed order, and rounds the sum.
        rows, starts = piece.key_copies
        return F.embedding_bag(rows, part.flatten(1), starts, mode="sum").unflatten(1, part.shape[1:])
    if total is None:
        total = part.new_zeros(tokens, *part.shape[1:], dtype=torch.promote_types(part.dtype, torch.float32))
    if isinstance(piece.keys, slice):
        total[piece.keys].add_(part)
    else:
        total.index_add_(0, piece.keys, part.to(total.dtype))
    return total
