"""The sampler against plain transformers, and against the distribution that it should follow."""

import copy

import numpy as np
import pytest
import torch
from scipy import stats

from framework.core.runtime.device import pick_runtime
from framework.generation import batch_decoders as decoding
from framework.generation import decoders
from framework.generation.drawing import Sampling, draw
from framework.generation.feed import Request
from framework.generation.sampler import TokenSampler
from framework.generation.tree_decoder import TreeDecoder
from framework.models import pack_language_model
from framework.models.forward.heads import FullLogitsHead
from tests.support import families, tiny

STOPS = range(5, 45)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def sampler_of(model, device="cpu"):
    return TokenSampler(pack_language_model(model.to(device), pick_runtime(device, "fp32"), 64), STOPS)


def requests(limit=12):
    prompts = [np.random.RandomState(length).randint(50, 260, length).astype(np.int32) for length in (3, 11, 11, 17)]
    prompts[2][4:] = 77
    return [Request(prompt, limit - sample, (row, sample)) for row, prompt in enumerate(prompts) for sample in range(3)]


@torch.no_grad()
def plain_sample(model, request, sampling):
    """One sequence at a time and without a cache."""
    tokens, stream, entropy = [], np.random.RandomState(request.seed), 0
    while len(tokens) < request.limit and not set(tokens) & set(STOPS):
        logits = model(input_ids=torch.tensor([[*request.prompt, *tokens]]), use_cache=False).logits[:, -1]
        tokens.append(int(draw(logits, sampling, [stream])[0]))
        entropy += float(torch.distributions.Categorical(logits=logits / sampling.temperature).entropy())
    return tokens, pytest.approx(entropy, rel=1e-4)


@pytest.mark.slow_except("llama-*")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *(f"{name}.published" for name in families.FAMILIES)])
def test_batches_give_what_each_request_gives_alone(family, device):
    def build():
        return families.model(family.removesuffix(".published")) if "." in family else tiny.model(family)

    sampler, sampling, plain = sampler_of(build(), device), Sampling(0.7), build()
    assert sampler.decoder is not decoding.Decoder
    assert (sampler.decoder is TreeDecoder) == (sampler.packed.packing == "tree" and not sampler.packed.recurrence)
    expected = [plain_sample(plain, request, sampling) for request in requests()]
    assert len({len(tokens) for tokens, _ in expected}) > 2
    for most_rows in (None, 5):
        assert [(one.tokens, one.entropy) for one in sampler(requests(), sampling, 1024, most_rows)] == expected


def test_a_model_whose_cache_is_wrong_is_decoded_without_one(monkeypatch):
    monkeypatch.setattr(decoding.CacheDecoder, "_select", lambda self, rows: None)
    sampler = sampler_of(tiny.model("bloom"))
    assert sampler.decoder is decoding.Decoder
    expected = [plain_sample(tiny.model("bloom"), request, Sampling())[0] for request in requests(5)]
    assert [sample.tokens for sample in sampler(requests(5), Sampling(), 1024)] == expected


def test_the_decoder_that_passed_on_a_copy_serves_the_whole_model_under_any_head(monkeypatch):
    packed = sampler_of(tiny.model()).packed.with_head(FullLogitsHead())
    packed.adopt(tiny.model().bfloat16())
    monkeypatch.setattr(decoders, "_fastest_exact", lambda *arguments: pytest.fail("the test ran again"))
    assert TokenSampler(copy.deepcopy(packed), STOPS).decoder is TreeDecoder


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_prompt_is_read_once_and_a_finished_sample_no_further(family):
    sampler, fed = sampler_of(model := tiny.model(family)), []
    model.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: fed.append(inputs[0].numel()))
    samples = sampler([Request(np.arange(60, 90, dtype=np.int32), 12, (seed,)) for seed in range(8)], Sampling(), 1024)
    assert sum(fed) == 30 + sum(len(sample.tokens) - 1 for sample in samples) < 30 + 8 * 11


@pytest.mark.slow_except("*temperature=0.6*")
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.6), Sampling(1.3, top_k=9), Sampling(top_p=0.8)], ids=str)
def test_tokens_follow_the_models_distribution(sampling):
    model, prompt, count = tiny.model(), np.arange(60, 66, dtype=np.int32), 6000
    with torch.no_grad():
        expected = (model(torch.tensor(prompt[None]).long()).logits[0, -1].double() / sampling.temperature).softmax(-1)
    ranked, order = expected.sort(descending=True)
    expected[order[ranked.cumsum(0) - ranked >= sampling.top_p]] = 0
    expected[order[sampling.top_k or len(order) :]] = 0
    expected = (count * expected / expected.sum()).numpy()
    samples = sampler_of(model)([Request(prompt, 1, (7, seed)) for seed in range(count)], sampling, 1024)
    observed = np.bincount([sample.tokens[0] for sample in samples], minlength=len(expected))
    assert not observed[expected == 0].any()
    bins = np.where(expected >= 5, np.arange(len(expected)), expected.argmax())  # Rare tokens join a common one.
    observed, expected = (np.bincount(bins, counts)[np.unique(bins)] for counts in (observed, expected))
    assert stats.chisquare(observed, expected).pvalue > 1e-3
