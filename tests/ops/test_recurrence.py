"""Convolutions and scans over random trees, against each sequence alone."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from framework.ops import TokenTree
from framework.ops.recurrence import check_variable_length_scan, tree_convolution, tree_scan
from framework.ops.tree_nodes import TreeNodes


def random_tree(seed):
    """Branches grow from any token, some sequences are prefixes of others, and many nodes have one token."""
    draw, sequences = random.Random(seed), [[0]]
    for _ in range(draw.randint(0, 9)):
        stem = draw.choice(sequences)
        tail = draw.choices(range(3), k=draw.choice([0, 1, 1, 2, 5, 70, 300]))
        sequences.append(stem[: draw.randint(0, len(stem))] + tail or [1])
    return TokenTree([np.array(sequence, np.int32) for sequence in sequences])


def decaying_sum(tensors, state, keeps_state, boundaries):
    """state = decay * state + value, for each token."""
    if boundaries is not None:
        spans = itertools.pairwise(boundaries)
        parts = [
            decaying_sum([t[:, start:end] for t in tensors], None if state is None else state[n : n + 1], True, None)
            for n, (start, end) in enumerate(spans)
        ]
        return torch.cat([output for output, _ in parts], 1), torch.cat([final for _, final in parts])
    values, log_decays = tensors
    totals = log_decays.cumsum(1).exp()
    outputs = totals * ((values / totals).cumsum(1) + (0 if state is None else state[:, None]))
    return outputs, outputs[:, -1] if keeps_state else None


def assert_follows_paths(tree, actual, alone, inputs):
    """The tensors have the shape (1, tokens, width)."""
    expected = torch.cat([alone([tensor[:, path] for tensor in inputs]) for path in tree.paths], 1)
    actual = actual[:, np.concatenate(tree.paths)]
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (actual, expected)))


@pytest.mark.parametrize("plan", ["batched_plan", "variable_length_plan"])
@pytest.mark.parametrize("seed", range(25))
def test_a_scan_follows_each_path(seed, plan):
    tree = random_tree(seed)
    torch.manual_seed(seed)
    inputs = [(scale * torch.rand(1, len(tree), 3, dtype=torch.float64)).requires_grad_() for scale in (1, -0.02)]
    actual = tree_scan(decaying_sum, inputs, getattr(TreeNodes(tree), plan))
    assert_follows_paths(tree, actual, lambda tensors: decaying_sum(tensors, None, False, None)[0], inputs)


@pytest.mark.parametrize(("size", "dilation"), [(1, 1), (4, 1), (3, 2)])
@pytest.mark.parametrize("seed", range(10))
def test_a_convolution_follows_each_path(seed, size, dilation):
    tree, context = random_tree(seed), (size - 1) * dilation
    torch.manual_seed(seed)
    weight, bias, inputs = (torch.randn(shape, dtype=torch.float64) for shape in ((3, 1, size), 3, (1, len(tree), 3)))

    def convolve(row):
        return F.conv1d(F.pad(row, (context, 0)), weight, bias, dilation=dilation, groups=3)

    actual = tree_convolution(convolve, inputs.requires_grad_().mT, TreeNodes(tree), context).mT
    assert_follows_paths(tree, actual, lambda tensors: convolve(tensors[0].mT).mT, [inputs])


def test_the_variable_length_plan_has_one_call_a_depth_and_no_padding():
    system = list(range(50))
    sequences = [[*system, row, 7, 8, answer, *[9] * row] for row in range(40) for answer in (100, 101)]
    tree = TokenTree([np.array(sequence, np.int32) for sequence in sequences])
    plan = TreeNodes(tree).variable_length_plan
    assert [[len(call.boundaries) - 1 for call in level] for level in plan.levels] == [[1], [40], [80]]
    assert sorted(plan.gather.tolist()) == list(range(len(tree)))


def test_the_check_refuses_a_kernel_that_ignores_boundaries_or_state_gradients():
    samples = [torch.rand(1, 50, 3), -0.02 * torch.rand(1, 50, 3)]
    check_variable_length_scan(decaying_sum, decaying_sum, samples, torch.float32)

    def detaches(tensors, state, keeps_state, boundaries):
        return decaying_sum(tensors, None if state is None else state.detach(), keeps_state, boundaries)

    def runs_on(tensors, state, keeps_state, boundaries):
        return decaying_sum(tensors, None, False, None)[0], decaying_sum(tensors, state, True, boundaries)[1]

    for broken in (detaches, runs_on):
        with pytest.raises(ValueError, match="differs from the reference"):
            check_variable_length_scan(broken, decaying_sum, samples, torch.float32)
