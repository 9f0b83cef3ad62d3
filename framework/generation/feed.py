"""What is asked of a sampler, what it answers, and the `Feed` through which both pass while it runs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from framework.data.images.picture import PlacedImage, content_keys
from framework.ops import Tokens, content_bytes


@dataclass(frozen=True)
class Request:
    """Asks for one sample of at most `limit` tokens after `prompt`.

    Attributes:
        seed: The numbers on which alone its draws depend. Without any, they come from torch's global generator.
        dialogue: Names the dialogue of which this is a turn, if more turns may follow. The keys and values of its
            tokens are then kept, so that the next turn reads only what is new.
        images: The images whose placeholders the prompt holds.
        keeps_routes: Whether the sample of a model under training is to have its `routes`.
    """

    prompt: Tokens
    limit: int
    seed: tuple[int, ...] = ()
    dialogue: Hashable | None = None
    images: tuple[PlacedImage, ...] = ()
    keeps_routes: bool = False

    @cached_property
    def keys(self) -> Tokens:
        """What each token of the prompt stands for, as in `TokenSequence.content_keys`."""
        return content_keys(self.prompt, self.images)

    @property
    def content(self) -> bytes:
        """What the prompt holds. Requests that have the same share its computation."""
        return content_bytes(self.keys)


@dataclass
class Sample:
    """The continuation of one prompt.

    Attributes:
        tokens: The tokens that were drawn, with the stop token if one ended them.
        entropy: The sum of the entropies of the distributions that they were drawn from.
        logprobs: Each token's log-probability, if the sample comes from another engine than the model under training.
        routes: For each token, the experts of the pass that it was drawn from, as (layers, experts of a token). It is
            empty unless the request has asked for them and the model has fused experts.
    """

    tokens: list[int] = field(default_factory=list)
    entropy: float = 0.0
    logprobs: list[float] | None = None
    routes: list[np.ndarray] = field(default_factory=list, kw_only=True, compare=False)


class Feed(Protocol):
    """Hands requests to a sampler as they arise, and receives their samples. Each request has a key of the feed's own.

    Other ranks may be waiting for this one, so a feed does not raise: it records a failure, and finishes.
    """

    @property
    def is_finished(self) -> bool:
        """Whether no further sample is wanted. The sampler then drops any that are under way."""

    def take(self, patience: float) -> list[tuple[Any, Request]]:
        """Return the requests that are new, after waiting up to `patience` seconds if there are none."""

    def give(self, key: Any, sample: Sample) -> None:
        """Receive the sample of the request that had this key."""


class FixedFeed:
    """A feed whose requests are all known from the start.

    Attributes:
        samples: The sample of each request, once the feed is finished.
    """

    def __init__(self, requests: Sequence[Request]) -> None:
        self.samples = [Sample() for _ in requests]
        self._new = list(enumerate(requests))
        self._missing = len(requests)

    @property
    def is_finished(self) -> bool:
        return not self._missing

    def take(self, patience: float) -> list[tuple[int, Request]]:
        taken = self._new
        self._new = []
        return taken

    def give(self, key: int, sample: Sample) -> None:
        self.samples[key] = sample
        self._missing -= 1
