"""Tests flex attention's mask and graph, and what happens when it cannot be compiled. It all runs on the CPU."""

import functools

import numpy as np
import pytest
import torch
from torch._inductor.exc import InductorError
from torch.nn.attention import flex_attention
from torch.utils.checkpoint import checkpoint

from framework.ops import AttentionOptions, TokenTree, attention, attention_flex, reference_attention, tree_attention
from framework.ops.attention_flex_mask import BLOCK, flex_mask
from framework.ops.attention_flex_tiles import fitting_tiles
from framework.ops.kernel_choice import KernelChoice
from tests.ops.test_attention import CPU, branching_tree, random_inputs, with_gradients
from tests.ops.test_kernels import assert_matches, pretend_to_have
from tests.support import emulations


@pytest.fixture(autouse=True)
def _h100(monkeypatch):
    pretend_to_have("h100", monkeypatch)
    monkeypatch.setattr(attention_flex, "_too_large", set())


def random_tree(seed, causal):
    """Each sequence leaves an earlier one at a random depth. Some lengths are whole blocks."""
    random = np.random.default_rng(seed)
    sequences = [np.zeros(0, np.int32)]
    for _ in range(1 + seed % 5):
        parent = sequences[random.integers(len(sequences))]
        length = random.choice([1, 40, BLOCK, 2 * BLOCK, 3 * BLOCK + 7])
        prefix = parent[: random.integers(len(parent) + 1)]
        sequences.append(np.r_[prefix, random.integers(10**6, size=length)].astype(np.int32))
    return TokenTree(sequences[1:], CPU, causal)


def pairs_that_attend(tree, window, size):
    """Return the mask as the definition gives it, one sequence at a time."""
    seen = np.zeros((size, size), bool)
    for path in tree.paths:
        distance = np.arange(len(path))[:, None] - np.arange(len(path))
        allowed = abs(distance) < (window or len(path))
        if tree.causal:
            allowed &= distance >= 0
        seen[np.ix_(path, path)] |= allowed
    return seen


def as_table(lists):
    table = np.zeros(lists.columns.shape[2:], bool)
    for row, count in enumerate(lists.counts[0, 0]):
        table[row, lists.columns[0, 0, row, :count].numpy()] = True
    return table


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 1, BLOCK, 2 * BLOCK - 1, 2 * BLOCK])
@pytest.mark.parametrize("causal", [True, False])
def test_the_mask_lists_exactly_the_blocks_that_are_seen_and_those_seen_whole(window, causal):
    for seed in range(20):
        tree = random_tree(seed, causal)
        mask = flex_mask(tree, window)
        tokens = len(mask.positions)
        blocks = -(-tokens // BLOCK)
        seen = pairs_that_attend(tree, window, blocks * BLOCK)
        padding = np.arange(len(tree), tokens)
        seen[padding, padding] = True
        squares = seen.reshape(blocks, BLOCK, blocks, BLOCK)
        wholly = squares.all((1, 3))
        partly = squares.any((1, 3)) & ~wholly
        np.testing.assert_array_equal(as_table(mask.wholly_seen), wholly)
        np.testing.assert_array_equal(as_table(mask.partly_seen), partly)
        np.testing.assert_array_equal(as_table(mask.wholly_seeing), wholly.T)
        np.testing.assert_array_equal(as_table(mask.partly_seeing), partly.T)
        rows = torch.arange(tokens)
        sees = attention_flex.block_mask(mask, tokens).mask_mod
        np.testing.assert_array_equal(sees(None, None, rows[:, None], rows), seen[:tokens, :tokens])


def test_the_mask_is_the_one_that_torch_would_make():
    tree = branching_tree()
    ours = attention_flex.block_mask(flex_mask(tree, 280), len(tree))
    theirs = flex_attention.create_block_mask(ours.mask_mod, None, None, len(tree), len(tree), "cpu")
    assert theirs.full_kv_num_blocks.any()
    for side in ("kv", "full_kv", "q", "full_q"):
        for part in ("num_blocks", "indices"):
            torch.testing.assert_close(getattr(ours, f"{side}_{part}"), getattr(theirs, f"{side}_{part}"))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_torchs_own_flex_attention_forward(monkeypatch):
    monkeypatch.setattr(attention_flex, "_compiled", lambda: torch.no_grad()(attention_flex._attend))
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    tree = branching_tree()
    options = AttentionOptions(0.3, 200, 1.5, torch.randn(4))
    inputs = [tensor.detach() for tensor in random_inputs(tree)]
    actual = attention_flex.flex_attention(*inputs, tree, options)
    torch.testing.assert_close(actual, reference_attention(*inputs, tree, options))
    assert not actual.requires_grad


@pytest.mark.slow
def test_one_graph_serves_every_length_window_and_gradient_mode(monkeypatch):
    """It is traced as on a GPU, and the graph then runs in torch's plain operations."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setattr(attention_flex, "_compiled", functools.cache(attention_flex._compiled.__wrapped__))
    ids = np.arange(600, dtype=np.int32)
    sinks = torch.nn.Parameter(torch.linspace(0, 2, 4))
    # With a limit of 1 in place of 8, a second graph shows that it has been raised.
    with torch._dynamo.config.patch(recompile_limit=1):
        for length, window in ((300, None), (1, None), (5, 3), (128, None), (129, 7), (512, 200)):
            tree = TokenTree([ids[: length // 2 + 1], np.r_[ids[: length // 8], ids[length // 2 + 1 : length]]])
            options = AttentionOptions(0.3, window, 1.5, sinks)
            assert_matches(attention_flex.flex_attention, tree, options)
        with torch.inference_mode():
            inputs = [tensor.clone() for tensor in random_inputs(tree)]
            actual = attention_flex.flex_attention(*inputs, tree, options)
            torch.testing.assert_close(actual, reference_attention(*inputs, tree, options))
        assert len(graphs) == 1
        assert_matches(attention_flex.flex_attention, tree, AttentionOptions(0.3, softcap=3.0))
        assert (torch._dynamo.config.recompile_limit, torch._dynamo.config.specialize_float) == (1, False)
    assert len(graphs) == 2


def from_inductor(error):
    return InductorError(error, None)


def failing_when(error_of, monkeypatch):
    """Emulate the graph, which raises whatever `error_of` returns for its soft cap and tiles. Return the calls."""
    calls = []

    def attend(*arguments):
        calls.append(arguments[-2:])
        if error := error_of(*arguments[-2:]):
            raise error
        return attention_flex._attend(*arguments)

    monkeypatch.setattr(attention_flex, "_compiled", lambda: attend)
    monkeypatch.setattr(flex_attention, "flex_attention", emulations.flex)
    return calls


def test_tiles_that_turn_out_too_large_give_way_to_smaller_ones_once(monkeypatch):
    larger, smaller = (tiles.kernel_options() for tiles in fitting_tiles(torch.float32, 16))
    too_large = from_inductor(RuntimeError("No valid triton configs. OutOfResources: out of resource: shared memory"))
    calls = failing_when(lambda softcap, tiles: too_large if tiles == larger else None, monkeypatch)
    for _ in range(2):
        assert_matches(attention_flex.flex_attention, branching_tree(), AttentionOptions(0.3))
    assert [tiles for _, tiles in calls] == [larger, smaller, smaller]


@pytest.fixture
def _only_flex(monkeypatch):
    choice = KernelChoice("flex", "", attention_flex.flex_attention)
    monkeypatch.setattr(attention, "candidates", lambda *kind: [choice])
    monkeypatch.setattr(attention, "choose_attention", functools.cache(attention.choose_attention.__wrapped__))
    monkeypatch.setattr(attention, "_failed", {})


@pytest.mark.usefixtures("_only_flex")
def test_a_later_compile_that_fails_hands_over_even_between_a_pass_and_its_recomputation(monkeypatch, capsys):
    """The start-up check and the first layer have a soft cap that compiles, and the second layer has not."""
    disk_full = from_inductor(OSError("disk full"))
    calls = failing_when(lambda softcap, tiles: disk_full if softcap == 3.0 else None, monkeypatch)

    def two_layers(attend, tree, query, key, value):
        for softcap in (1.5, 3.0):
            options = AttentionOptions(0.3, softcap=softcap)
            query = checkpoint(attend, query, key, value, tree, options, use_reentrant=False)
        return query

    for _ in range(2):
        tree = branching_tree()
        inputs = random_inputs(tree)
        actual = with_gradients(two_layers(tree_attention, tree, *inputs), inputs)
        expected = with_gradients(two_layers(reference_attention, tree, *inputs), inputs)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    # These are the check, the two layers, and the first one's recomputation. The second tree does not try again.
    assert [softcap for softcap, _ in calls] == [1.5, 1.5, 3.0, 1.5]
    assert capsys.readouterr().err.count("flex attention could not be compiled (disk full)") == 1


@pytest.mark.usefixtures("_only_flex")
def test_running_out_of_memory_while_compiling_is_left_to_the_engines_retry(monkeypatch):
    error = from_inductor(torch.OutOfMemoryError("CUDA out of memory"))
    failing_when(lambda softcap, tiles: error if softcap == 3.0 else None, monkeypatch)
    tree = branching_tree()
    with pytest.raises(RuntimeError, match="out of memory"):
        tree_attention(*random_inputs(tree), tree, AttentionOptions(0.3, softcap=3.0))
    assert not attention._failed
