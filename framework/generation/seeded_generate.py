"""Makes the draws of transformers' `generate` follow from each row's own seed, as those of `TokenSampler` do."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.core import BaseModel
from framework.core.private.transformers_names import LOGITS_PROCESSORS
from framework.generation.drawing import Sampling, draw
from framework.models.patches.replace import replacing


@contextmanager
def seeded_draws(model: BaseModel, seeds: Sequence[tuple[int, ...]]) -> Iterator[None]:
    """Draw each row's token after all of `generate`'s own processors, and leave it no other token to sample."""
    streams = [np.random.RandomState(seed) for seed in seeds]
    stock = getattr(model, LOGITS_PROCESSORS)

    def only_the_drawn(input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens, _ = draw(scores, Sampling(), streams)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    def with_draw(*arguments: Any, **options: Any) -> Any:
        processors = stock(*arguments, **options)
        # This is the call's own copy. The token that is left is then taken without a draw from torch's generator.
        options["generation_config"].do_sample = False
        return type(processors)([*processors, only_the_drawn])

    with replacing(model, LOGITS_PROCESSORS, with_draw):
        yield


@contextmanager
def seeded_torch(seed: tuple[int, ...], device: torch.device) -> Iterator[None]:
    """Seed torch's own generators, and put their states back afterwards."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(np.random.RandomState(seed).randint(2**31))
        yield
