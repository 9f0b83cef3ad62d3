"""What vLLM is asked for a sample and what it must answer, whether it is a server or runs in this process."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from framework.engine import Request, Sample, Sampling

_LOWEST_TEMPERATURE = 0.01  # vLLM silently raises a lower one to this.
_HIGHEST_TEMPERATURE = 2.0
_PLAIN_SAMPLING = {
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_p": 0.0,
    "watermarking": False,
    "ignore_eos": True,  # Only the run's stop tokens end a sample.
}
"""What a request leaves out, vLLM takes from its flags or from its model's generation config."""


@dataclass
class ServedSample(Sample):
    """A sample of vLLM's. Its `logprobs` are normalised over the whole vocabulary, at `logprob_temperature`."""

    logprob_temperature: float = 1.0

    def is_whole(self, request: Request, stop_tokens: Collection[int]) -> bool:
        """Return whether it ends at a stop token or at the request's limit, and has each token's log-probability."""
        has_ended = bool(self.tokens) and (self.tokens[-1] in stop_tokens or len(self.tokens) == request.limit)
        return has_ended and len(self.tokens) == len(self.logprobs or ()) <= request.limit


def served_sample(tokens: list[int], logprobs: list[float], logprob_temperature: float) -> ServedSample:
    """Return the sample, with the surprise of its tokens as the estimate of their entropy."""
    return ServedSample(tokens, -sum(logprobs), logprobs, logprob_temperature)


def sampling_parameters(request: Request, sampling: Sampling, stop_tokens: Collection[int]) -> dict[str, Any]:
    """Return every setting of one sample, under vLLM's names. The seed is the request's, and not a rank's."""
    return {
        "max_tokens": request.limit,
        "seed": int(np.random.RandomState(request.seed).randint(2**31)),
        **asdict(sampling),
        **_PLAIN_SAMPLING,
        "stop_token_ids": list(stop_tokens),
        "logprobs": 0,
    }


def temperature_problems(temperature: float) -> Iterator[str]:
    """Yield the problem, with its key and its fix, of a temperature that vLLM does not sample at."""
    if not _LOWEST_TEMPERATURE <= temperature <= _HIGHEST_TEMPERATURE:
        yield (
            f"train.rollout.temperature: vLLM samples at {_LOWEST_TEMPERATURE:g} to {_HIGHEST_TEMPERATURE:g}, and "
            f"not at {temperature:g}. Choose one of those, or set train.rollout.engine=local."
        )
