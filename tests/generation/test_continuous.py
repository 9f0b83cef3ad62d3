"""Samples that join and leave at any token, and dialogues that are kept between turns, against plain transformers."""

import numpy as np
import pytest

from framework.generation.drawing import Sampling
from framework.generation.feed import Request
from tests.generation.test_sampling import plain_sample, sampler_of
from tests.support import families, tiny

SAMPLING = Sampling(0.8)


def build(family):
    return tiny.model(family) if family in tiny.FAMILIES else families.model(family)


class Dialogues:
    """A feed of dialogues of three turns. Each turn arrives some calls of `take` after the one before has ended."""

    def __init__(self, seed, rewrites):
        self.random = np.random.RandomState(seed)
        self.rewrites = rewrites
        prompts = [self.tokens(length) for length in (1, 20, 32, 45)]
        self.pending = [
            [self.random.choice([0, 0, 7]), Request(prompt, 9, (row, sample, 0), dialogue=(row, sample))]
            for row, prompt in enumerate(prompts)
            for sample in range(2)
        ]
        self.expected_turns = 3 * len(self.pending)
        self.answered = []

    def tokens(self, count):
        return self.random.randint(50, 260, count).astype(np.int32)

    @property
    def is_finished(self):
        return len(self.answered) == self.expected_turns

    def take(self, patience):
        due = [request for delay, request in self.pending if delay <= 0]
        self.pending = [[delay - 1, request] for delay, request in self.pending if delay > 0]
        return [(request, request) for request in due]

    def give(self, request, sample):
        self.answered.append((request, sample))
        *name, turn = request.seed
        if turn < 2:
            history = np.concatenate([request.prompt, np.array(sample.tokens, np.int32)])
            if self.rewrites:  # As a template does that drops earlier reasoning.
                history = history[: self.random.randint(len(history))]
            prompt = np.concatenate([history, self.tokens(self.random.randint(1, 30))])
            self.pending.append([self.random.randint(6), Request(prompt, 9, (*name, turn + 1), request.dialogue)])


@pytest.mark.slow_except("llama-rewritten-roomy")
@pytest.mark.parametrize("max_tokens", [pytest.param(1024, id="roomy"), pytest.param(16, id="cramped")])
@pytest.mark.parametrize("rewrites", [pytest.param(False, id="appended"), pytest.param(True, id="rewritten")])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_each_turn_gets_what_it_would_get_alone(family, rewrites, max_tokens):
    feed = Dialogues(len(family) + max_tokens, rewrites)
    sampler_of(build(family)).serve(feed, SAMPLING, max_tokens)
    plain = build(family)
    for request, sample in feed.answered:
        assert (sample.tokens, sample.entropy) == plain_sample(plain, request, SAMPLING)


def test_a_later_turn_reads_only_what_is_new():
    model = tiny.model()
    sampler = sampler_of(model)
    read = []
    model.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: read.append(inputs[0].numel()))
    feed = Dialogues(0, rewrites=False)
    sampler.serve(feed, SAMPLING, 1024)
    last_turns = [(request, sample) for request, sample in feed.answered if request.seed[-1] == 2]
    assert sum(read) <= sum(len(request.prompt) + len(sample.tokens) - 1 for request, sample in last_turns)


def test_a_waiting_request_joins_as_soon_as_another_has_ended():
    model = tiny.model()
    sampler = sampler_of(model)
    sampler.stop_tokens = frozenset()
    passes = []
    model.get_input_embeddings().register_forward_hook(lambda *arguments: passes.append(1))
    limits = [12, 3, 3, 3, 3]
    requests = [Request(np.arange(60, 66, dtype=np.int32) + row, limit, (row,)) for row, limit in enumerate(limits)]
    assert [len(sample.tokens) for sample in sampler(requests, SAMPLING, 1024, most_rows=2)] == limits
    assert len(passes) == 12
