"""Spreads sampling over the data-parallel replicas."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from framework.core.runtime import distributed
from framework.generation.drawing import Sampling
from framework.generation.feed import Feed, FixedFeed, Request, Sample
from framework.generation.sampler import TokenSampler
from framework.parallel import Strategy


def sampling_share(strategy: Strategy) -> tuple[int, int] | None:
    """Return the index of this rank's replica and the number of replicas, or None unless it is the replica's first."""
    if strategy.replica_group is not None and dist.get_rank(strategy.replica_group) > 0:
        return None
    return strategy.replica, strategy.replicas


def serve_on_replicas(
    strategy: Strategy, sampler: TokenSampler, feed: Feed, sampling: Sampling, max_tokens: int
) -> None:
    """Let each replica answer the feed of its first rank. It returns when all of them are finished."""
    free = min(distributed.gather(strategy.packed.runtime.free_memory()))
    shared = feed if strategy.replica_group is None else _ReplicaFeed(feed, strategy.replica_group)

    def serve(own: Sequence[int]) -> list[None]:
        sampler.serve(shared, sampling, max_tokens, free=free, while_idle=strategy.keep_in_step)
        return [None]

    was_training = strategy.training
    strategy.eval().generate(serve, range(strategy.replicas))
    strategy.train(was_training)


def sample_across_replicas(
    strategy: Strategy, sampler: TokenSampler, requests: Sequence[Request], sampling: Sampling, max_tokens: int
) -> list[Sample]:
    """Return all samples on every rank. The requests with one prompt go to one replica, which reads it once."""
    by_prompt: dict[bytes, list[int]] = {}
    for index, request in enumerate(requests):
        by_prompt.setdefault(request.content, []).append(index)
    share = sampling_share(strategy)
    groups = [] if share is None else list(by_prompt.values())[share[0] :: share[1]]
    own = [index for group in groups for index in group]
    feed = FixedFeed([requests[index] for index in own])
    serve_on_replicas(strategy, sampler, feed, sampling, max_tokens)
    parts = distributed.gather(dict(zip(own, feed.samples, strict=True)))
    by_index = {index: sample for part in parts for index, sample in part.items()}
    return [by_index[index] for index in range(len(requests))]


class _ReplicaFeed:
    """Gives all ranks that hold one model between them the requests of the first, at the same token."""

    def __init__(self, feed: Feed, group: dist.ProcessGroup) -> None:
        self.feed = feed
        self.group = group
        self.is_first = dist.get_rank(group) == 0
        self.is_finished = False

    def take(self, patience: float) -> list[tuple[Any, Request]]:
        own = self.feed.take(patience) if self.is_first else []
        requests, self.is_finished = distributed.gather(([one for _, one in own], self.feed.is_finished), self.group)[0]
        return own if self.is_first else [(None, request) for request in requests]

    def give(self, key: Any, sample: Sample) -> None:
        if self.is_first:
            self.feed.give(key, sample)
