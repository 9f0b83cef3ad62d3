"""Context parallelism: each rank has a run of the flat row's tokens, and in attention all tokens of some heads."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from framework.models.forward.packed import TokenSplit
from framework.ops import AttentionOptions, TokenTree, tree_attention
from framework.parallel.exchange import all_gather, all_to_all, exchange, reduce_scatter


def _padded(tensor: Tensor, length: int) -> Tensor:
    missing = length - len(tensor)
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor


class ContextSplit(TokenSplit):
    """A rank's run has a `multiple` of tokens, so that sequence parallelism can split it again.

    Every rank ends with the same outputs and the same loss, so gradients come out `group.size()` times too large.
    """

    def __init__(self, group: Any, multiple: int) -> None:
        self.group, self.multiple = group, multiple

    def own_length(self, length: int) -> int:
        return math.ceil(length / (self.group.size() * self.multiple)) * self.multiple

    def take(self, tensor: Tensor) -> Tensor:
        length = self.own_length(len(tensor))
        return _padded(tensor[self.group.rank() * length :][:length], length)

    def join(self, tensor: Tensor, length: int) -> Tensor:
        whole = exchange(tensor, all_gather, reduce_scatter, 0, self.group) if self.group.size() > 1 else tensor
        return whole[:length]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
        ranks = self.group.size()
        if ranks > 1:
            repeats = ranks // math.gcd(key.shape[1], ranks)  # Every rank needs the keys of its own heads.
            key, value = (tensor.repeat_interleave(repeats, dim=1) for tensor in (key, value))
            query, key, value = (exchange(t, all_to_all, all_to_all, 1, self.group, 0) for t in (query, key, value))
            if options.sinks is not None:
                options = dataclasses.replace(options, sinks=options.sinks.chunk(ranks)[self.group.rank()])
        output = tree_attention(query[: len(tree)], key[: len(tree)], value[: len(tree)], tree, options)
        output = _padded(output, len(query))
        return exchange(output, all_to_all, all_to_all, 0, self.group, 1) if ranks > 1 else output
