"""Compares `label_logprobs` with cross-entropy on the full logits, and bounds its memory."""

import pytest
import torch
import torch.nn.functional as F

from framework.ops import head, head_tiled, label_logprobs, reference_label_logprobs
from tests.support.memory import PeakMemory


def random_inputs(tokens, width, vocabulary, device="cpu"):
    torch.manual_seed(0)
    shapes = (tokens, width), (vocabulary, width), (vocabulary,)
    labels = torch.randint(vocabulary, (tokens,), device=device)
    labels[0], labels[-1] = 0, vocabulary - 1
    return *(torch.randn(shape, device=device, requires_grad=True) for shape in shapes), labels


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(head_tiled, "CPU_TILE", (16, 32))
    monkeypatch.setattr(head_tiled, "ACCELERATOR_TILE", (16, 32))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kept_bytes", [0, 5000, 10**9])
@pytest.mark.parametrize(("biased", "scale", "softcap"), [(False, 1.0, None), (True, 0.4, None), (True, 2.0, 3.0)])
@pytest.mark.parametrize("shape", [(1, 3, 2), (47, 31, 123), (32, 8, 64)])
def test_values_and_gradients(shape, biased, scale, softcap, kept_bytes, device, monkeypatch):
    monkeypatch.setattr(head, "KEPT_BYTES", kept_bytes)
    hidden, weight, bias, labels = random_inputs(*shape, device)
    inputs = [hidden, weight]
    if biased:
        inputs.append(bias)
    else:
        bias = None
    logits = F.linear(hidden.double(), weight.double(), bias.double() if biased else None) * scale
    exact = -F.cross_entropy(softcap * (logits / softcap).tanh() if softcap else logits, labels, reduction="none")
    upstream = torch.randn_like(exact).float()
    expected = exact.float(), *torch.autograd.grad(exact, inputs, upstream)
    for implementation in (label_logprobs, reference_label_logprobs):
        logps = implementation(hidden, weight, labels, bias, scale, softcap)
        actual = logps, *torch.autograd.grad(logps, inputs, upstream)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.usefixtures("small_tiles")
def test_huge_logits_a_frozen_weight_and_a_second_backward():
    hidden, weight, _, labels = random_inputs(20, 8, 70)
    # With integers, both implementations start from exactly the same logits.
    hidden, weight = hidden.detach().round().requires_grad_(), 1000 + weight.detach().round()
    logps, expected = label_logprobs(hidden, weight, labels), reference_label_logprobs(hidden, weight, labels)
    torch.testing.assert_close(logps, expected)
    wanted = torch.autograd.grad(expected.sum(), hidden)
    for _ in range(2):
        actual = torch.autograd.grad(logps.sum(), hidden, retain_graph=True)
        torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-2)


def test_a_label_outside_the_vocabulary_is_not_scored_as_another():
    hidden, weight, _, _ = random_inputs(3, 4, 10)
    assert label_logprobs(hidden, weight, torch.tensor([-100, 3, 10])).isnan().tolist() == [True, False, True]


@pytest.mark.slow
def test_memory_does_not_grow_with_tokens_times_vocabulary():
    peaks = []
    for tokens in (1024, 3072):
        hidden, weight, _, labels = random_inputs(tokens, 4, 150_000)
        with PeakMemory() as memory:
            label_logprobs(hidden, weight, labels).sum().backward()
        peaks.append(memory.peak)
    assert head.KEPT_BYTES / 2 < peaks[1] < peaks[0] + 2**20
    assert peaks[1] < 3072 * 150_000 * 4 / 5


def test_a_gradient_that_is_not_the_promised_one_is_not_finite():
    hidden, weight, labels = torch.randn(4, 8).requires_grad_(), torch.randn(20, 8), torch.arange(4)
    for upstream, is_finite in ((torch.full((4,), -0.3), True), (torch.arange(4.0), False)):
        logps = label_logprobs(hidden, weight, labels, direction=torch.ones(4))
        assert torch.autograd.grad(logps, hidden, upstream)[0].isfinite().all() == is_finite
