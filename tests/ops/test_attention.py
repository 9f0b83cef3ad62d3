"""Compares attention over a token tree with attention over each of its sequences alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from framework.ops import AttentionOptions, TokenTree, reference_attention, tree_attention

CPU = torch.device("cpu")


def branching_tree(device=CPU, causal=True):
    """Build a tree longer than two query blocks, with nested branches and non-adjacent segments of one shape."""
    ids = np.arange(700, dtype=np.int32)
    sequences = [ids[:300], np.r_[ids[:140], ids[300:480]], np.r_[ids[:140], ids[300:310], ids[500:503]], ids[600:601]]
    twins = [ids[510:513], ids[601:604], ids[20:160], ids[530:670]]
    return TokenTree(sequences + twins, device, causal)


def random_inputs(tree, dtype=torch.float32, value_width=8):
    torch.manual_seed(0)
    shapes = (4, 8), (2, 8), (2, value_width)
    return [torch.randn(len(tree), *shape, dtype=dtype, device=tree.device, requires_grad=True) for shape in shapes]


def with_gradients(output, inputs):
    return output, *torch.autograd.grad(output.sin().sum(), inputs)


@pytest.mark.parametrize("window", [None, 1, 5, 200])
@pytest.mark.parametrize("causal", [True, False])
def test_the_reference_is_each_sequence_attending_alone(window, causal):
    tree = branching_tree(causal=causal)
    inputs = random_inputs(tree)
    output = reference_attention(*inputs, tree, AttentionOptions(0.3, window))
    for path in tree.paths:
        reach = (window or len(path)) - 1
        mask = torch.ones(len(path), len(path)).tril(0 if causal else reach).triu(-reach).bool()
        alone = [tensor[path].transpose(0, 1) for tensor in inputs]
        expected = F.scaled_dot_product_attention(*alone, attn_mask=mask, scale=0.3, enable_gqa=True)
        torch.testing.assert_close(output[path], expected.transpose(0, 1))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("window", [None, 1, 5, 200])
@pytest.mark.parametrize("extra", ["none", "softcap", "sinks", "narrow values"])
@pytest.mark.parametrize("causal", [True, False])
def test_tree_attention_matches_the_reference(extra, window, causal, device):
    tree = branching_tree(device, causal)
    tensors = random_inputs(tree, value_width=4 if extra == "narrow values" else 8)
    sinks = torch.randn(4, device=device, requires_grad=True) if extra == "sinks" else None
    options = AttentionOptions(0.3, window, softcap=1.5 if extra == "softcap" else None, sinks=sinks)
    inputs = tensors if sinks is None else [*tensors, sinks]
    actual, expected = (
        with_gradients(attend(*tensors, tree, options), inputs) for attend in (tree_attention, reference_attention)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 1500, 5000])
def test_a_long_sequence_and_a_branch_of_it(window):
    ids = np.arange(2400, dtype=np.int32)
    tree, options = TokenTree([ids[:2100], np.r_[ids[:2050], ids[2200:]]]), AttentionOptions(0.3, window)
    inputs = random_inputs(tree)
    actual, expected = (
        with_gradients(attend(*inputs, tree, options), inputs) for attend in (tree_attention, reference_attention)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
