"""`ContinuousBatch`, which keeps a `TreeDecoder` busy: a request joins as soon as there is room for it."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.core.runtime.device import is_out_of_memory, not_finite_error, upload
from framework.generation.batch_limit import BatchLimit
from framework.generation.branches import Branch
from framework.generation.drawing import Sampling, draw_with, gumbel_noise
from framework.generation.feed import Request, Sample
from framework.generation.graph_decoding import DecodingGraphs
from framework.generation.memory_estimate import DecodingRoom
from framework.generation.pages import pages_for
from framework.generation.routes import RouteRecorder
from framework.generation.tree_decoder import TreeDecoder
from framework.models.forward.packed import PackedModel
from framework.ops import Tokens
from framework.ops.tree import common_prefix

# An accelerator draws this many tokens before the host looks at them. A sample that ends on the way wastes the rest.
_TOKENS_PER_WAIT = 16


@dataclass(eq=False)
class _Job:
    """A request, and its sample so far."""

    key: Any
    request: Request
    sample: Sample = field(default_factory=Sample)
    stream: np.random.RandomState | None = None
    coming_noise: np.ndarray | None = None

    @property
    def remaining(self) -> int:
        """The most tokens that it can still draw."""
        return self.request.limit - len(self.sample.tokens)

    @property
    def length(self) -> int:
        """The most tokens that its sequence can reach."""
        return len(self.request.prompt) + self.request.limit


class ContinuousBatch:
    """The requests that are being answered, and those that wait for room.

    Args:
        packed: The language model.
        stop_tokens: The ids that end a sample.
        sampling: The distribution.
        room: How much may be decoded at once.
        batch_limit: What lowers that if memory runs out all the same.
        routed: The modules of experts whose routes a request may ask for.
    """

    def __init__(
        self,
        packed: PackedModel,
        stop_tokens: frozenset[int],
        sampling: Sampling,
        room: DecodingRoom,
        batch_limit: BatchLimit,
        routed: Sequence[nn.Module] = (),
    ) -> None:
        self.packed = packed
        self.stop_tokens = stop_tokens
        self.sampling = sampling
        self.room = room
        self.batch_limit = batch_limit
        self.routed = routed
        self._decoder = TreeDecoder(packed, room.cached_tokens, RouteRecorder(routed))
        # All ranks must take part in each pass of a sharded model, which is also why it cannot try one again.
        self._graphs = DecodingGraphs(self._decoder, packed, sampling, is_sharded=not batch_limit.can_retry)
        self._tokens_per_wait = 1 if packed.runtime.device.type == "cpu" else _TOKENS_PER_WAIT
        self._vocabulary = 0
        self._waiting: deque[_Job] = deque()
        self._jobs: dict[Branch, _Job] = {}

    @property
    def is_idle(self) -> bool:
        """Whether it has no request to answer."""
        return not (self._jobs or self._waiting)

    def add(self, arrivals: Sequence[tuple[Any, Request]]) -> None:
        """Queue requests. Prompts that begin alike become neighbours, and a dialogue that has begun comes first."""
        arrivals = sorted(arrivals, key=lambda arrival: arrival[1].content)
        self.packed.expect_images([request.images for _, request in arrivals], is_next=True)
        for key, request in arrivals:
            if request.dialogue is not None and self._decoder.has_dialogue(request.dialogue):
                self._waiting.appendleft(_Job(key, request))
            else:
                self._waiting.append(_Job(key, request))

    @torch.no_grad()
    def advance(self) -> list[tuple[Any, Sample]]:
        """Draw a token or a few for each sample, and return those that are complete, with their keys."""
        self._admit()
        try:
            tokens, entropies = self._draw()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        else:
            return self._record(tokens, entropies)
        self._start_again()  # This is outside the handler, whose traceback holds the cache.
        return []

    def close(self) -> None:
        """Free its CUDA graphs, which must not outlast the copies of the weights that they read."""
        self._graphs.close()

    def _admit(self) -> None:
        """Let waiting requests join, as far as the cache holds them to their limits and one pass can read them."""
        if not self._waiting or len(self._jobs) >= self.room.samples:
            return
        stems = {job.request.content: pages_for(len(job.request.prompt)) for job in self._jobs.values()}
        pages = sum(stems.values()) + sum(pages_for(job.request.limit) for job in self._jobs.values())
        longest = max((job.length for job in self._jobs.values()), default=0)
        reading = _Reading()
        while self._waiting:
            job = self._waiting[0]
            request = job.request
            pages += pages_for(request.limit) + (0 if request.content in stems else pages_for(len(request.prompt)))
            stems[request.content] = 0
            longest = max(longest, job.length)
            is_first_to_join = not reading.size
            reading.add(request.keys, self._decoder.known_tokens(request.keys, request.dialogue))
            has_room = (
                len(self._jobs) < self.batch_limit.most_rows(self.room.samples, longest)
                and pages <= pages_for(self.room.cached_tokens)
                and (is_first_to_join or reading.size <= self.room.read_tokens)
            )
            if self._jobs and not has_room:
                return
            # Unlike the newer generators, RandomState gives the same stream in every release of NumPy.
            job.stream = np.random.RandomState(request.seed) if request.seed else None
            branch = self._decoder.join(request.keys, request.dialogue, limit=request.limit, images=request.images)
            self._jobs[branch] = self._waiting.popleft()

    def _draw(self) -> tuple[list[list[int]], list[list[float]]]:
        """Return some new tokens of each running sample, and the entropies that they were drawn with."""
        decoder = self._decoder
        latest = [self._jobs[branch].sample.tokens[-1] for branch in decoder.running]
        tokens = upload(latest, decoder.device) if latest else None
        count = min(self._tokens_per_wait, max(job.remaining for job in self._jobs.values()))
        drawn = []
        if decoder.has_arrivals:
            logits = decoder.step(tokens, count)
            self._vocabulary = logits.shape[1]
            noise = self._noise(count)  # Only the pass has settled the order of the samples.
            drawn.append(draw_with(logits, self.sampling, noise[0]))
            tokens = drawn[0][0]
            del logits
        else:
            noise = self._noise(count)
        assert tokens is not None
        drawn += self._graphs.draw(tokens, noise[len(drawn) :])
        for index in range(len(drawn), count):
            drawn.append(draw_with(decoder.step(tokens, count - index), self.sampling, noise[index]))
            tokens = drawn[-1][0]
        # Floats are exact for ids below 2**24.
        table = torch.stack([torch.stack(columns, 1).float() for columns in zip(*drawn, strict=True)])
        self._make_noise([job for job in self._jobs.values() if job.remaining > count])  # The device is busy meanwhile.
        table = table.cpu()
        return table[0].long().tolist(), table[1].tolist()

    def _noise(self, count: int) -> Sequence[Tensor | None]:
        """Return the running samples' noise for each of `count` draws. Fewer than usual are the last of them all."""
        jobs = [self._jobs[branch] for branch in self._decoder.running]
        self._make_noise(jobs)
        parts = [job.coming_noise[:count] for job in jobs if job.coming_noise is not None]
        for job in jobs:
            job.coming_noise = None
        return upload(np.stack(parts, 1), self._decoder.device).unbind() if parts else [None] * count

    def _make_noise(self, jobs: Sequence[_Job]) -> None:
        for job in jobs:
            if job.coming_noise is None and job.stream is not None and self.sampling.temperature != 0:
                job.coming_noise = gumbel_noise(job.stream, self._tokens_per_wait, self._vocabulary)

    def _record(self, tokens: list[list[int]], entropies: list[list[float]]) -> list[tuple[Any, Sample]]:
        complete = []
        running = list(self._decoder.running)
        routes = self._decoder.routes.take(
            [row for row, branch in enumerate(running) if self._jobs[branch].request.keeps_routes]
        )
        for row, branch in enumerate(running):
            job = self._jobs[branch]
            for number, (token, entropy) in enumerate(zip(tokens[row], entropies[row], strict=True)):
                if math.isnan(entropy):
                    raise not_finite_error(self.packed.runtime)
                job.sample.tokens.append(token)
                job.sample.entropy += entropy
                if row in routes:
                    job.sample.routes.append(routes[row][number])
                if token in self.stop_tokens or len(job.sample.tokens) == job.request.limit:
                    read = np.concatenate([job.request.keys, np.array(job.sample.tokens[:-1], np.int32)])
                    self._decoder.leave(branch, job.request.dialogue, read)
                    del self._jobs[branch]
                    complete.append((job.key, job.sample))
                    break
        return complete

    def _start_again(self) -> None:
        """Drop the cache, and queue its samples from their beginning, for a smaller batch without graphs."""
        jobs = list(self._jobs.values())
        self._jobs = {}
        self._waiting.extendleft(_Job(job.key, job.request) for job in reversed(jobs))
        longest = max(job.length for job in jobs)
        most_tokens = min(self.room.cached_tokens, len(jobs) * longest // 2)
        self._decoder = TreeDecoder(self.packed, most_tokens, RouteRecorder(self.routed))
        self._graphs.close()
        self.batch_limit.shrink(len(jobs), longest)


@dataclass
class _Reading:
    """Measures the work of a pass that reads prompts, in tokens."""

    _new_prompt_tokens: int = 0
    _latest_prompt: Tokens = field(default_factory=lambda: np.empty(0, np.int32))
    _extensions: int = 0
    _most_added: int = 0
    _longest: int = 0

    @property
    def size(self) -> int:
        """Extensions are padded, and each gathers its past, of which a token weighs far less than one that is read."""
        return self._new_prompt_tokens + self._extensions * (self._most_added + self._longest // 8)

    def add(self, prompt: Tokens, known: int) -> None:
        if known:
            self._extensions += 1
            self._most_added = max(self._most_added, len(prompt) - known)
            self._longest = max(self._longest, len(prompt))
        else:
            self._new_prompt_tokens += len(prompt) - common_prefix(self._latest_prompt, prompt)
            self._latest_prompt = prompt
