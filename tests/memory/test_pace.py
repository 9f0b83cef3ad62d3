"""The default micro-batch and `train.compile: auto` follow from the job and the card."""

from types import SimpleNamespace

import pytest
import torch

from framework.core.runtime.peak_flops import peak_flops
from framework.memory.pace import RunLength, busy_tokens, gains_from_compiling

SMALL = SimpleNamespace(multiplied=106e6, layers=30)  # SmolLM2-135M
MEDIUM = SimpleNamespace(multiplied=1.41e9, layers=28)  # Qwen3-1.7B
CARDS = {"h100": "NVIDIA H100 80GB HBM3", "4090": "NVIDIA GeForce RTX 4090", "t4": "Tesla T4", "unknown": "NVIDIA X1"}


def runtime(card, kind="cuda"):
    return SimpleNamespace(device=torch.device(kind), precision="bf16", peak_flops=peak_flops(CARDS[card]))


def test_a_smaller_model_and_a_faster_card_need_more_tokens():
    assert busy_tokens(SMALL, runtime("h100")) == 65536
    assert busy_tokens(MEDIUM, runtime("h100")) == 4096
    assert busy_tokens(SMALL, runtime("t4")) == 4096
    assert busy_tokens(MEDIUM, runtime("t4")) == 1024


@pytest.mark.parametrize("card", CARDS)
def test_ten_minutes_are_compiled_whether_the_card_or_the_host_is_the_limit(card):
    card_at_a_fifth = 0.2 * (runtime(card).peak_flops or 100e12)
    assert gains_from_compiling(RunLength(flops=600 * card_at_a_fifth, steps=50), MEDIUM, runtime(card))
    assert gains_from_compiling(RunLength(flops=1e12, steps=6000), SMALL, runtime(card))
    assert not gains_from_compiling(RunLength(flops=1e13, steps=21), SMALL, runtime(card)), "the quick start"
