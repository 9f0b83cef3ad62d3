"""Tests that perplexity weighs every token equally and stays finite."""

import math

import pytest
import torch

from framework.data.batch import Batch
from framework.data.example import Example
from framework.metrics import Perplexity


def perplexity(*answers):
    """Add each (log-probability, length) as a batch of one pair, whose second answer must not count."""
    metric = Perplexity()
    for logp, length in answers:
        outputs = {"logps": torch.tensor([[logp, -99.0]]), "lengths": torch.tensor([[length, 5]])}
        metric.add(outputs, Batch([Example(1, "", [])]))
    return metric.evaluate()["ppl"]


def test_batches_are_weighed_by_token():
    assert perplexity((-1.0, 1), (-19.0, 9)) == pytest.approx(math.exp(2))


def test_a_diverged_model_gives_a_number():
    assert 1e300 < perplexity((-1e6, 1)) < math.inf
