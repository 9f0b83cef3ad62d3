"""Tests that perplexity weighs every token equally and stays finite."""

import math

import pytest
import torch

from framework.metrics import Perplexity


def gathered(logp, length):
    metric = Perplexity()
    metric.add({"logps": torch.tensor([[logp, -99.0]]), "lengths": torch.tensor([[length, 5]])}, None)
    return metric


def test_merging_weighs_by_token():
    metric = gathered(-1.0, 1)
    metric.merge(gathered(-19.0, 9))
    assert metric.evaluate() == pytest.approx({"ppl": math.exp(2)})


def test_a_diverged_model_gives_a_number():
    assert 1e300 < gathered(-1e6, 1).evaluate()["ppl"] < math.inf
