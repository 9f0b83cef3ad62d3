"""Context parallelism: each rank holds a slice of the packed tokens, and in attention all tokens of some heads."""

import dataclasses
import math

import torch
from torch import Tensor

from framework.models.forward.heads import TokenSplit
from framework.ops import AttentionOptions, TokenTree, tree_attention
from framework.parallel.megatron.exchange import all_gather, all_to_all, exchange, reduce_scatter, undo_all_to_all

_HEADS = 1  # Queries, keys and values have the shape (tokens, heads, size).


@dataclasses.dataclass(eq=False)
class ContextSplit(TokenSplit):
    """Splits the packed tokens evenly across the ranks of `group`, padding them at the end.

    Every rank ends with the same outputs and the same loss, so gradients come out `group.size()` times too large.

    Attributes:
        group: The context-parallel process group.
        multiple: A rank's number of tokens is a multiple of this, so that sequence parallelism can split them again.
    """

    group: torch.distributed.ProcessGroup
    multiple: int

    def local_length(self, length: int) -> int:
        """Return how many tokens each rank gets out of `length`, padding included."""
        return math.ceil(length / (self.group.size() * self.multiple)) * self.multiple

    def take(self, tensor: Tensor) -> Tensor:
        length = self.local_length(len(tensor))
        start = self.group.rank() * length
        return _padded(tensor[start : start + length], length)

    def join(self, tensor: Tensor, length: int) -> Tensor:
        if self.group.size() > 1:
            tensor = exchange(tensor, all_gather, reduce_scatter, 0, self.group)
        return tensor[:length]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
        ranks = self.group.size()
        if ranks > 1:
            # Every rank needs the keys and values of its query heads, so shared heads are repeated until they divide.
            repeats = ranks // math.gcd(key.shape[_HEADS], ranks)
            key, value = (tensor.repeat_interleave(repeats, dim=_HEADS) for tensor in (key, value))
            query, key, value = (
                exchange(tensor, all_to_all, undo_all_to_all, _HEADS, self.group) for tensor in (query, key, value)
            )
            if options.sinks is not None:
                options = dataclasses.replace(options, sinks=options.sinks.chunk(ranks)[self.group.rank()])
        output = tree_attention(query[: len(tree)], key[: len(tree)], value[: len(tree)], tree, options)
        output = _padded(output, len(query))
        return exchange(output, undo_all_to_all, all_to_all, _HEADS, self.group) if ranks > 1 else output


def _padded(tensor: Tensor, length: int) -> Tensor:
    missing = length - len(tensor)
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor
