"""Draws tokens from logits, such that a sample's tokens depend on its own seed and on nothing else in its batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from framework.core.runtime.device import upload

_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Sampling:
    """The distribution that tokens are drawn from. A `temperature` of 0 is greedy, and a `top_k` of 0 is no limit.

    The token `never` is not drawn. It is the placeholder of images, for which a sample would have no image.
    """

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    never: int | None = None


def draw(logits: Tensor, sampling: Sampling, streams: Sequence[np.random.RandomState] | None) -> tuple[Tensor, Tensor]:
    """Return a token for each row of `logits` (samples, vocabulary), and the row's entropy after the temperature.

    The entropy is NaN where the logits have overflowed, in greedy decoding too.

    The token wins a race in which each log-probability gets Gumbel noise. Rounding changes the winner only in a near
    tie, whereas it would move every boundary of a cumulative sum. A race among blocks of the vocabulary, and then one
    within the winning block, need only twice the square root of the vocabulary's size in random numbers.

    Without `streams`, torch's global generator draws as it does in transformers' `generate`.
    """
    noise = None
    if streams is not None and sampling.temperature != 0:
        noise = upload(np.concatenate([gumbel_noise(stream, 1, logits.shape[1]) for stream in streams]), logits.device)
    return draw_with(logits, sampling, noise)


def gumbel_noise(stream: np.random.RandomState, count: int, vocabulary: int) -> np.ndarray:
    """Return the noise of a sample's next `count` draws, which is the same however many are asked for at once."""
    return stream.gumbel(size=(count, 2, math.isqrt(vocabulary - 1) + 1)).astype(np.float32)


def draw_with(logits: Tensor, sampling: Sampling, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """Do what `draw` does, given each row's `gumbel_noise` for this token."""
    if sampling.temperature == 0:
        return _allowed(logits, sampling).argmax(-1), logits.amax(-1).float() * 0
    probabilities, entropies = distribution(logits, sampling)
    return choose(probabilities, noise), entropies


def distribution(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Return each row's probabilities at a temperature above 0, and its entropy before `top_k` and `top_p`."""
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = _allowed(logits, sampling).float() / sampling.temperature
    probabilities = logits.softmax(-1)
    entropies = -probabilities.clamp(min=_TINY).log_().mul_(probabilities).sum(-1)  # `xlogy` is not vectorised.
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    if sampling.top_k or sampling.top_p < 1:
        probabilities = logits.softmax(-1)
    return probabilities, entropies


def _allowed(logits: Tensor, sampling: Sampling) -> Tensor:
    if sampling.never is None:
        return logits
    logits = logits.clone()
    logits[:, sampling.never : sampling.never + 1].fill_(-math.inf)
    return logits


def choose(probabilities: Tensor, noise: Tensor | None) -> Tensor:
    """Return the token that wins each row's race, or without `noise` one that torch's global generator draws."""
    if noise is None:
        # On a GPU, NaN would fail an assertion that ends the process, before the caller has seen the entropy.
        return torch.multinomial(probabilities.nan_to_num(1.0), 1)[:, 0]
    side = noise.shape[-1]
    padded = torch.nn.functional.pad(probabilities, (0, side * side - probabilities.shape[1]))
    blocks = padded.unflatten(1, (side, side))
    block = (blocks.sum(-1).log() + noise[:, 0]).argmax(-1)
    within = blocks[torch.arange(len(block), device=block.device), block]
    return block * side + (within.log() + noise[:, 1]).argmax(-1)
