"""Tests the attention that a CUDA GPU gets, real or simulated, in its own half precision and in fp32."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from framework.core.console import recorded_warnings
from framework.ops import AttentionOptions, TokenTree, attention_cuda, reference_attention, tree_attention
from framework.ops.attention import choose_attention
from framework.ops.attention_efficient import efficient_attention
from framework.ops.kernel_choice import TOLERANCES, require_close
from tests.ops.test_attention import branching_tree, with_gradients
from tests.support.real_layers import Layer, distinct_layers

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda", 0)
LAYERS = distinct_layers()


def half_precision():
    return torch.float16 if attention_cuda.predates_flash() else torch.bfloat16


def assert_matches(kernel, query, key, value, tree, options):
    """The reference runs on the CPU in fp32."""
    leaves = [query, key, value] if options.sinks is None else [query, key, value, options.sinks]
    copies = [tensor.detach().cpu().float().requires_grad_() for tensor in leaves]
    upstream = torch.randn(*query.shape[:2], value.shape[2]).to(query.dtype)
    on_device = upstream.to(CUDA)
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = kernel(query, key, value, tree, options)
        actual = output, *torch.autograd.grad(output, leaves, on_device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    sinks = None if options.sinks is None else copies[3]
    output = reference_attention(*copies[:3], tree, replace(options, sinks=sinks))
    expected = output, *torch.autograd.grad(output, copies, upstream.float())
    for result, reference in zip(actual, expected, strict=True):
        if reference.any():
            require_close([result.cpu()], [reference], query.dtype)
        else:  # A query that sees one key has no gradient.
            assert result.abs().max() <= TOLERANCES[query.dtype]


@pytest.mark.parametrize("name", LAYERS)
def test_a_published_layer_gets_a_fused_kernel_that_is_right_from_one_token_up_and_never_waits(name):
    layer = LAYERS[name]
    dtype = half_precision()
    if layer.dropout:
        layer = replace(layer, dropout=1e-9)  # This much drops nothing.
    with recorded_warnings() as warnings:
        choice = choose_attention(CUDA, dtype, layer.features())
        tree_attention(*layer.call(3, CUDA, dtype))  # Compiling a kernel for the layer's own scale may wait, once.
        for tokens in (1, 2, 37):
            assert_matches(tree_attention, *layer.call(tokens, CUDA, dtype))
        if layer.window is not None:
            assert_matches(tree_attention, *replace(layer, window=20).call(150, CUDA, dtype))
    assert not warnings
    # Without flash, dropout goes through torch's public function, for a block of queries at a time.
    assert (choice.name == "blockwise") == (layer.dropout > 0 and attention_cuda.predates_flash())


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (Layer(4, 2, 64), "efficient"),
        (Layer(4, 2, 64, window=5), "efficient"),
        (Layer(4, 2, 64, window=5, causal=False), "flex"),
        (Layer(4, 2, 8, softcap=1.5, sinks=True), "flex"),
        (Layer(4, 2, 64, dropout=1e-9), "blockwise"),
    ],
)
def test_the_kernel_of_fp32(layer, name):
    assert choose_attention(CUDA, torch.float32, layer.features()).name == name
    for tokens in (1, 127, 128, 300):
        assert_matches(tree_attention, *layer.call(tokens, CUDA, torch.float32))


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize(
    ("causal", "window"), [(False, None), (True, None), (True, 1), (True, 5), (True, 200), (True, 999)]
)
def test_the_memory_efficient_kernel_on_nested_branches(causal, window, in_pieces, monkeypatch):
    if in_pieces:
        monkeypatch.setattr(attention_cuda, "MIN_KEYS_PER_CALL", 0)
        monkeypatch.setattr(attention_cuda, "MAX_KEY_COPIES", 0.5)
    tree = branching_tree(CUDA, causal)
    inputs = [torch.randn(len(tree), *shape).to(CUDA).requires_grad_() for shape in ((6, 16), (2, 16), (2, 8))]
    assert_matches(efficient_attention, *inputs, tree, AttentionOptions(0.3, window))


def test_one_long_sequence_among_many_short_ones_takes_little_scratch_memory():
    """In one call, the memory-efficient kernel's backward pass would make room for 201 long ones."""
    tree = TokenTree([np.arange(2000, dtype=np.int32), *np.arange(5000, 5200, dtype=np.int32)[:, None]], CUDA)
    inputs = [torch.randn(len(tree), 2, 64).to(CUDA).requires_grad_() for _ in range(3)]
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with_gradients(efficient_attention(*inputs, tree, AttentionOptions(0.3)), inputs)
    assert torch.cuda.max_memory_allocated() - before < 25 * inputs[0].nbytes


def test_the_gradient_of_a_prefix_with_many_answers_is_added_up_in_fp32():
    """Each answer adds the same term, and a sum in 16 bits would stop growing, or drift."""
    dtype = half_precision()
    answers = 3000
    tree = TokenTree([np.array([0, 1 + answer], np.int32) for answer in range(answers)], CUDA)
    query, key, value = (torch.zeros(len(tree), 1, 8, dtype=dtype, device=CUDA, requires_grad=True) for _ in range(3))
    output = tree_attention(query, key, value, tree, AttentionOptions(1.0))
    (gradient,) = torch.autograd.grad(output, value, torch.ones_like(output))
    assert gradient[0].cpu().equal(torch.full((1, 8), 1 + answers / 2).to(dtype))
