"""`TokenSampler`, which continues prompts for online training, evaluation and the pipelines."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch

from framework.core.runtime.device import not_finite_error
from framework.generation.batch_decoders import Decoder
from framework.generation.batch_limit import BatchLimit
from framework.generation.continuous import ContinuousBatch
from framework.generation.decoders import choose_decoder
from framework.generation.decoding_weights import DecodingWeights
from framework.generation.drawing import Sampling, draw
from framework.generation.feed import Feed, FixedFeed, Request, Sample
from framework.generation.memory_estimate import DecodingRoom, GenerationMemory
from framework.generation.routes import RouteRecorder, routed_modules
from framework.generation.tree_decoder import TreeDecoder
from framework.models.forward.compile import uncompiled
from framework.models.forward.packed import PackedModel
from framework.models.vision.inputs import Shown

# A token in the key-value cache takes far less memory than one whose activations are kept for backward.
CACHED_PER_TRAINED_TOKEN = 16
_READ_PER_TRAINED_TOKEN = 4
# Beyond these numbers, a larger batch draws hardly more tokens in a second.
_MOST_SAMPLES = 512
_MOST_SAMPLES_ON_CPU = 64
# How long a sampler with nothing to do waits for a request, before it looks after the other ranks.
_PATIENCE_SECONDS = 0.02
# Making the `DecodingWeights` takes about as long as they save in this many passes.
_FEWEST_PASSES_TO_COPY = 16


class TokenSampler:
    """Samples in batches. A prompt is read once for all its samples in a batch, and a finished sample leaves it.

    Args:
        packed: The language model.
        stop_tokens: The ids that end a sample.
        memory: The estimate of a batch's memory, if batches are to be kept within what is free.
        batch_limit: What splits a batch that runs out of memory all the same. By default it is a new one.
        is_trained: Whether the model also makes training passes, whose memory is free while it samples.
    """

    def __init__(
        self,
        packed: PackedModel,
        stop_tokens: Collection[int],
        memory: GenerationMemory | None = None,
        batch_limit: BatchLimit | None = None,
        is_trained: bool = False,
    ) -> None:
        self.packed = packed
        self.stop_tokens = frozenset(stop_tokens)
        self.memory = memory
        self.batch_limit = batch_limit or BatchLimit(packed.runtime)
        self.is_trained = is_trained
        self.decoder = choose_decoder(packed).decoder
        self._routed = routed_modules(packed.model) if is_trained else []
        # From this column on, such a model scales its queries by a position in which the padding counts.
        config = packed.model.config.get_text_config()
        self._longest_padded = config.floor_scale if getattr(config, "attn_temperature_tuning", False) else math.inf

    def __call__(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        max_tokens: int,
        most_rows: int | None = None,
        free: int | None = None,
    ) -> list[Sample]:
        """Return a sample for each request. The other arguments are those of `serve`."""
        feed = FixedFeed(requests)
        self.serve(feed, sampling, max_tokens, most_rows, free)
        return feed.samples

    def serve(
        self,
        feed: Feed,
        sampling: Sampling,
        max_tokens: int,
        most_rows: int | None = None,
        free: int | None = None,
        while_idle: Callable[[], None] = lambda: None,
    ) -> None:
        """Answer the requests of `feed` until it is finished.

        Args:
            feed: What to sample. It is called outside autocast, since it may run the user's code.
            sampling: The distribution.
            max_tokens: The token budget of a training micro-batch, from which the size of a batch is derived.
            most_rows: The limit on the number of samples in a batch, if any.
            free: The bytes that a batch may take. Ranks that sample together must give the same number.
            while_idle: Is called whenever there is nothing to answer.
        """
        runtime = self.packed.runtime
        if self.packed.vision is not None:
            sampling = replace(sampling, never=self.packed.vision.token)
        # Only a sharded model cannot try a pass again.
        is_sharded = not self.batch_limit.can_retry
        copies = None if is_sharded else DecodingWeights(self.packed.model, runtime, free, self.is_trained)
        if copies is not None and free is not None:
            free -= copies.size
        batch = None
        if self.decoder is TreeDecoder:
            room = self._room(max_tokens, most_rows, free)
            batch = ContinuousBatch(self.packed, self.stop_tokens, sampling, room, self.batch_limit, self._routed)
        # One block of autocast spans all passes, so that it casts each weight once.
        with (
            nullcontext() if copies is not None and copies.repacks else self.packed.unchanging_weights(),
            runtime.autocast(),
            without_cudnn_attention(),
            uncompiled(),
            ExitStack() as copying,
            nullcontext() if batch is None else closing(batch),
        ):
            while not feed.is_finished:
                with torch.autocast(runtime.device.type, enabled=False):
                    taken = feed.take(_PATIENCE_SECONDS if batch is None or batch.is_idle else 0)
                answered = [(key, Sample()) for key, request in taken if request.limit <= 0]
                arrivals = [(key, request) for key, request in taken if request.limit > 0]
                if copies is not None and any(request.limit >= _FEWEST_PASSES_TO_COPY for _, request in arrivals):
                    copying.enter_context(copies.made())
                    copies = None
                if batch is not None and (arrivals or not batch.is_idle):
                    batch.add(arrivals)
                    answered += batch.advance()
                elif arrivals:
                    keys, requests = zip(*arrivals, strict=True)
                    answered += zip(keys, self._in_turn(requests, sampling, max_tokens, most_rows, free), strict=True)
                else:
                    while_idle()
                with torch.autocast(runtime.device.type, enabled=False):
                    for key, sample in answered:
                        feed.give(key, sample)

    def _room(self, max_tokens: int, most_rows: int | None, free: int | None) -> DecodingRoom:
        is_cpu = self.packed.runtime.device.type == "cpu"
        samples = most_rows or (_MOST_SAMPLES_ON_CPU if is_cpu else _MOST_SAMPLES)
        read_tokens = max_tokens if is_cpu else max_tokens * _READ_PER_TRAINED_TOKEN
        room = DecodingRoom(samples, max_tokens * CACHED_PER_TRAINED_TOKEN, read_tokens)
        if self.memory is None or free is None:
            return room
        return self.memory.decoding_room(room, choose_decoder(self.packed).values_per_layer, free)

    @torch.no_grad()
    def _in_turn(
        self, requests: Sequence[Request], sampling: Sampling, max_tokens: int, most_rows: int | None, free: int | None
    ) -> list[Sample]:
        """Sample one batch after another, each to its end."""
        samples = [Sample() for _ in requests]

        def sample_rows(rows: Sequence[int]) -> None:
            drawn = self._sample_batch([requests[row] for row in rows], sampling)
            for row, sample in zip(rows, drawn, strict=True):
                samples[row] = sample

        # Equal prompts become neighbours.
        rows = sorted(range(len(requests)), key=lambda row: (-len(requests[row].prompt), requests[row].content))
        self.in_batches(sample_rows, requests, rows, max_tokens, most_rows, free, self.decoder.pads)
        return samples

    def in_batches(
        self,
        generate: Callable[[Sequence[int]], None],
        requests: Sequence[Request],
        rows: Sequence[int],
        max_tokens: int,
        most_rows: int | None,
        free: int | None,
        pads: bool,
    ) -> None:
        """Call `generate` on consecutive parts of `rows`, each as large as the limits of `serve` allow.

        Args:
            generate: Answers the requests at some indices. It is called again with fewer if memory runs out.
            requests: All requests.
            rows: The indices of those to answer, with the longest prompts first.
            max_tokens: The token budget of a training micro-batch.
            most_rows: The limit on the number of rows in a batch, if any.
            free: The bytes that a batch may take.
            pads: Whether the prompts of a batch may differ in length.
        """
        while rows:
            width = len(requests[rows[0]].prompt)
            limit = 0
            size = 0
            for row in rows[:most_rows]:
                limit = max(limit, requests[row].limit)
                fits = (size + 1) * (width + limit) <= max_tokens * CACHED_PER_TRAINED_TOKEN
                may_pad = pads and width + limit < self._longest_padded
                if size and not (fits and (may_pad or len(requests[row].prompt) == width)):
                    break
                size += 1
            if self.memory is not None and free is not None:
                size = self.memory.most_rows(size, width, limit, free)
            self.batch_limit.run(generate, rows[:size], width + max(requests[row].limit for row in rows[:size]))
            rows = rows[size:]

    def _sample_batch(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        samples = [Sample() for _ in requests]
        prompts = {request.content: Shown(request.prompt, request.images) for request in requests}
        numbers = {key: number for number, key in enumerate(prompts)}
        parents = np.array([numbers[request.content] for request in requests])
        assert issubclass(self.decoder, Decoder)
        decoder = self.decoder(self.packed, list(prompts.values()), parents)
        decoder.routes = recorder = RouteRecorder(self._routed)
        # Unlike the newer generators, RandomState gives the same stream in every release of NumPy.
        streams = [np.random.RandomState(request.seed) for request in requests if request.seed]
        active = list(range(len(requests)))
        logits = decoder.start()
        while True:
            tokens, entropies = draw(logits, sampling, [streams[row] for row in active] if streams else None)
            recorder.keep(recorder.latest)
            routes = recorder.take([index for index, row in enumerate(active) if requests[row].keeps_routes])
            kept = []
            drawn = zip(active, tokens.tolist(), entropies.tolist(), strict=True)
            for index, (row, token, entropy) in enumerate(drawn):
                if math.isnan(entropy):
                    raise not_finite_error(self.packed.runtime)
                samples[row].tokens.append(token)
                samples[row].entropy += entropy
                samples[row].routes.extend(routes.get(index, ()))
                if token not in self.stop_tokens and len(samples[row].tokens) < requests[row].limit:
                    kept.append(index)
            if not kept:
                return samples
            if len(kept) == len(active):
                logits = decoder.advance(tokens, None)
            else:
                active = [active[index] for index in kept]
                logits = decoder.advance(tokens[kept], np.array(kept))


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for each new shape of attention, and so would for every decoded token."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
