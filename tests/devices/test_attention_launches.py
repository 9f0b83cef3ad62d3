"""Holds attention on a tree with shared prefixes to its launches, forward and backward together."""

import numpy as np
import pytest
import torch

from framework.ops import AttentionOptions, TokenTree, tree_attention
from tests.simulator import counters

CARD = "h100"


def count_a_layer(prompt, answers, dtype):
    """Count the second layer of a micro-batch, since the first also uploads the indices that all of them share."""
    ids = np.arange(prompt + 10 * answers, dtype=np.int32)
    tree = TokenTree([np.r_[ids[:prompt], answer] for answer in ids[prompt:].reshape(answers, -1)], "cuda")
    inputs = [torch.zeros(len(tree), heads, 8, dtype=dtype, device="cuda", requires_grad=True) for heads in (4, 2, 2)]
    upstream = torch.ones_like(inputs[0])
    for _ in range(2):
        with counters.counting() as counts:
            torch.autograd.grad(tree_attention(*inputs, tree, AttentionOptions(0.3)), inputs, upstream)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompt", "answers", "dtype", "launches"),
    [
        pytest.param(50, 1, torch.bfloat16, 2, id="nothing shared"),
        # Each pass gathers keys and values and attends, and backward adds up the two gradients.
        pytest.param(50, 2, torch.bfloat16, 8, id="a pair"),
        pytest.param(500, 16, torch.bfloat16, 8, id="a group with a long prompt"),
        # The memory-efficient kernel also repeats the two in each pass, and adds up their groups.
        pytest.param(50, 2, torch.float32, 14, id="a pair in fp32"),
    ],
)
def test_a_layer_takes_few_launches_and_never_waits(prompt, answers, dtype, launches, worker):
    counts = worker.call(count_a_layer, prompt, answers, dtype)
    assert counts.launches.total() == launches, counts.launches
    assert not counts.waits
