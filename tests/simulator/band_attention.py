"""The arithmetic that the variable-length attention kernels of CUDA and Ascend have in common, on the host in fp32."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tests.simulator.host_views import on_device, on_host


@dataclass(frozen=True)
class BandAttention:
    """Attention within each of many sequences, whose last query stands at its last key.

    Attributes:
        query_ends: The index at which each sequence's queries end, after a leading 0.
        key_ends: The same for its keys.
        left: How many keys before its own a query sees. None is no limit.
        right: How many keys after its own it sees.
        scale: The factor of the scores.
        dropout: The probability that a weight is dropped.
        seed: The seed of the dropout mask.
    """

    query_ends: list[int]
    key_ends: list[int]
    left: int | None
    right: int | None
    scale: float
    dropout: float
    seed: int

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the output. All tensors are on the device, and are (tokens, heads, size)."""
        output = torch.empty(*query.shape[:2], value.shape[2])
        for rows, _, (_, _, values), weights, kept in self._sequences(query, key, value):
            output[rows] = ((weights * kept) @ values).transpose(0, 1)
        return on_device(output, query.dtype)

    def backward(self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """Return the gradients of the query, the key and the value. Autograd is not at hand inside a kernel."""
        d_query, d_key, d_value = (torch.empty(tensor.shape) for tensor in (query, key, value))
        key_heads = key.shape[1]
        for rows, columns, (queries, keys, values), weights, kept in self._sequences(query, key, value):
            upstream = on_host(gradient)[rows].float().transpose(0, 1)
            d_weights = upstream @ values.mT * kept
            d_scores = weights * (d_weights - (d_weights * weights).sum(-1, keepdim=True)) * self.scale
            d_query[rows] = (d_scores @ keys).transpose(0, 1)
            d_key[columns] = _sum_groups(d_scores.mT @ queries, key_heads)
            d_value[columns] = _sum_groups((weights * kept).mT @ upstream, key_heads)
        return tuple(on_device(tensor, query.dtype) for tensor in (d_query, d_key, d_value))

    def _sequences(self, query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple]:
        """Yield each sequence's two slices, its inputs with the heads first, its weights and their dropout factors."""
        if (self.query_ends[-1], self.key_ends[-1]) != (len(query), len(key)):
            raise RuntimeError("The sequences do not end where the tensors do.")
        group = query.shape[1] // key.shape[1]
        all_queries = on_host(query).float().transpose(0, 1)
        all_keys = on_host(key).float().repeat_interleave(group, 1).transpose(0, 1)
        all_values = on_host(value).float().repeat_interleave(group, 1).transpose(0, 1)
        generator = torch.Generator().manual_seed(self.seed)
        row_spans = itertools.starmap(slice, itertools.pairwise(self.query_ends))
        column_spans = itertools.starmap(slice, itertools.pairwise(self.key_ends))
        for rows, columns in zip(row_spans, column_spans, strict=True):
            queries = all_queries[:, rows]
            keys = all_keys[:, columns]
            scores = queries @ keys.mT * self.scale
            weights = scores.masked_fill(self._hidden(*scores.shape[1:]), -torch.inf).softmax(-1)
            kept = 1.0
            if self.dropout:
                kept = (torch.rand(weights.shape, generator=generator) >= self.dropout) / (1 - self.dropout)
            yield rows, columns, (queries, keys, all_values[:, columns]), weights, kept

    def _hidden(self, queries: int, keys: int) -> Tensor:
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
        hidden = torch.zeros(queries, keys, dtype=torch.bool)
        if self.left is not None:
            hidden |= ahead < -self.left
        if self.right is not None:
            hidden |= ahead > self.right
        return hidden


def _sum_groups(gradient: Tensor, key_heads: int) -> Tensor:
    """Add up the query heads that share a key head, and put the tokens first."""
    return gradient.unflatten(0, (key_heads, -1)).sum(1).transpose(0, 1)


def draw_seed(device: torch.device) -> int:
    """Return a seed for a dropout mask from the device's generator. Call it inside `one_launch`."""
    return int(torch.randint(2**31, (), device=device))
