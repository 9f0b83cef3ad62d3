"""Spreads sampling over the data-parallel replicas."""

from collections.abc import Sequence

from framework.core.runtime import distributed
from framework.generation.drawing import Sampling
from framework.generation.sampler import Request, Sample, TokenSampler
from framework.parallel import Strategy


def sample_across_replicas(
    strategy: Strategy, sampler: TokenSampler, requests: Sequence[Request], sampling: Sampling, max_tokens: int
) -> list[Sample]:
    """Return all samples on every rank. The requests with one prompt go to one replica, which reads it once."""
    by_prompt: dict[bytes, list[int]] = {}
    for index, request in enumerate(requests):
        by_prompt.setdefault(request.content, []).append(index)
    free = min(distributed.gather(strategy.packed.runtime.free_memory()))

    def sample_groups(groups: Sequence[list[int]]) -> list[dict[int, Sample]]:
        own = [requests[index] for group in groups for index in group]
        samples = iter(sampler(own, sampling, max_tokens, free=free))
        return [{index: next(samples) for index in group} for group in groups]

    was_training = strategy.training
    groups = strategy.eval().generate(sample_groups, list(by_prompt.values()))
    strategy.train(was_training)
    by_index = {index: sample for group in groups for index, sample in group.items()}
    return [by_index[index] for index in range(len(requests))]
