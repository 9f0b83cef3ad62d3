"""Tests the accelerators' attention kernels under emulation, and on the real devices where there are any."""

import functools
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention import current_flash_attention_impl, flex_attention, restore_flash_attention_impl

from framework.ops import (
    AttentionOptions,
    TokenTree,
    attention,
    attention_cuda,
    attention_flex,
    reference_attention,
    tree_attention,
)
from framework.ops.attention import AttentionFeatures, candidates, check_kernel, choose_attention
from framework.ops.attention_npu import fusion_attention
from framework.ops.attention_plain import blockwise_attention
from framework.ops.kernel_choice import require_close
from tests.ops.test_attention import CPU, branching_tree, random_inputs, with_gradients
from tests.simulator.cards import CARDS
from tests.support import emulations

KERNELS = {"flash": attention_cuda.varlen_attention, "flex": attention_flex.flex_attention, "npu": fusion_attention}


def pretend_to_have(name, monkeypatch):
    """Let the choice of kernels see a card. The tensors stay on the CPU."""
    card = CARDS[name]
    properties = SimpleNamespace(major=card.capability[0], shared_memory_per_block_optin=card.shared_memory_per_block)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index=None: properties)
    monkeypatch.setattr(attention, "predates_flash", lambda: not card.has_flash_attention)


@pytest.fixture
def emulated(monkeypatch):
    pretend_to_have("h100", monkeypatch)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", emulations.flash_attention_backward)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", emulations.flash_attention_forward)
    monkeypatch.setattr(attention_flex, "_compiled", lambda: attention_flex._attend)
    monkeypatch.setattr(flex_attention, "flex_attention", emulations.flex)
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu_fusion_attention=emulations.npu_fusion_attention))


def assert_matches(kernel, tree, options):
    tensors = random_inputs(tree)
    inputs = tensors if options.sinks is None else [*tensors, options.sinks]
    actual, expected = (
        with_gradients(attend(*tensors, tree, options), inputs) for attend in (kernel, reference_attention)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("window", [None, 1, 5])
@pytest.mark.parametrize("causal", [True, False])
def test_a_call_under_an_emulation_of_its_kernel(name, window, causal, emulated):
    ids = np.arange(60, dtype=np.int32)
    tree = TokenTree(
        [ids[:30], np.r_[ids[:14], ids[30:48]], np.r_[ids[:14], ids[30:33], ids[50:53]], ids[59:]], CPU, causal
    )
    options = AttentionOptions(0.3, window)
    assert_matches(KERNELS[name], tree, options)
    # This much dropout drops nothing.
    extra = {"softcap": 1.5, "sinks": torch.randn(4).requires_grad_()} if name == "flex" else {"dropout": 1e-12}
    assert_matches(KERNELS[name], tree, replace(options, **extra))


@pytest.mark.parametrize("name", ["flash", "flash in pieces", "npu", "blockwise"])
def test_backward_keeps_each_key_and_value_once(name, emulated, monkeypatch):
    if name == "flash in pieces":
        name = "flash"
        monkeypatch.setattr(attention_cuda, "MIN_KEYS_PER_CALL", 0)
    prompt = np.arange(40, dtype=np.int32)
    tree = TokenTree([np.r_[prompt, [100 + row] * (1 + row % 3)].astype(np.int32) for row in range(12)])
    kernel, inputs, kept = KERNELS.get(name, blockwise_attention), random_inputs(tree), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = kernel(*inputs, tree, AttentionOptions(0.3))
    log_sums = 4 * len(tree) * output.shape[1]
    assert sum(kept.values()) <= sum(tensor.nbytes for tensor in (*inputs, output)) + log_sums
    assert_matches(kernel, tree, AttentionOptions(0.3))


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("softcap", [True, False])
def test_blockwise_backward_drops_what_forward_dropped(causal, softcap):
    check_kernel(
        blockwise_attention, CPU, torch.float32, AttentionFeatures(8, 8, causal, softcap=softcap, dropout=True)
    )


@pytest.mark.slow
def test_the_npu_call_is_split_at_its_limit_of_sequences(emulated):
    tree = TokenTree([np.array([7, number], np.int32) for number in range(1100)])
    assert_matches(fusion_attention, tree, AttentionOptions(0.3))


@pytest.mark.parametrize(
    ("card", "dtype", "needs", "names"),
    [
        ("h100", torch.bfloat16, AttentionFeatures(128, 128), ["flash", "flex", "efficient"]),
        ("h100", torch.float16, AttentionFeatures(32, 32, causal=False, dropout=True), ["flash"]),
        ("h100", torch.bfloat16, AttentionFeatures(256, 256, softcap=True), ["flex"]),
        ("h100", torch.bfloat16, AttentionFeatures(512, 512), ["flex", "efficient"]),
        ("h100", torch.bfloat16, AttentionFeatures(12, 8), ["flex"]),
        ("h100", torch.float32, AttentionFeatures(64, 64), ["efficient", "flex"]),
        ("h100", torch.float32, AttentionFeatures(64, 64, dropout=True), []),
        ("4090", torch.bfloat16, AttentionFeatures(192, 128), ["flex", "efficient"]),
        ("4090", torch.bfloat16, AttentionFeatures(512, 512), ["efficient", "flex"]),
        ("t4", torch.float16, AttentionFeatures(64, 64), ["efficient", "flex"]),
        ("t4", torch.float16, AttentionFeatures(64, 64, causal=False, window=True), ["flex"]),
        ("t4", torch.float16, AttentionFeatures(64, 64, dropout=True), []),
        ("t4", torch.float16, AttentionFeatures(512, 512), ["efficient"]),
        ("t4", torch.float32, AttentionFeatures(256, 256, softcap=True), []),
        ("910b", torch.float32, AttentionFeatures(64, 64, window=True), ["npu_fusion"]),
        ("910b", torch.bfloat16, AttentionFeatures(64, 64, sinks=True), []),
    ],
)
def test_which_kernels_are_tried(card, dtype, needs, names, monkeypatch):
    if CARDS[card].kind == "cuda":
        pretend_to_have(card, monkeypatch)
    assert [choice.name for choice in candidates(CARDS[card].kind, dtype, needs)] == names


def test_a_kernel_that_differs_is_named_and_the_next_is_used(emulated, monkeypatch, capsys):
    def ignores_the_window(*given, **options):
        return emulations.flash_attention_forward(*given, **{**options, "window_size_left": -1})

    def backward_ignores_it(*given, **options):
        return emulations.flash_attention_backward(*given, **{**options, "window_size_left": -1})

    monkeypatch.setattr(attention, "candidates", lambda kind, dtype, needs: candidates("cuda", torch.bfloat16, needs))
    choose, needs, state = choose_attention.__wrapped__, AttentionFeatures(8, 8, window=True), torch.get_rng_state()
    assert choose(CPU, torch.float32, replace(needs, dropout=True)).name == "flash"
    assert torch.get_rng_state().equal(state)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", ignores_the_window)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_backward", backward_ignores_it)
    assert choose(CPU, torch.float32, needs).name == "flex"
    assert "flash failed its check on this device (it differs from the reference" in capsys.readouterr().err
    monkeypatch.setattr(attention_flex, "_compiled", lambda: 1 / 0)
    last = choose(CPU, torch.float32, needs)
    assert (last.name, last.reason) == ("blockwise", "efficient failed its check")  # A CPU does not have it.


@pytest.fixture
def flash3(emulated, monkeypatch):
    """A Hopper GPU with FlashAttention 3, which torch really activates. It lists the version that served each call."""
    Path("flash_attn_interface.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(torch.ops, "flash_attn_3", SimpleNamespace(fwd=None, bwd=None), raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(attention, "candidates", lambda kind, dtype, needs: candidates("cuda", torch.bfloat16, needs))
    served = SimpleNamespace(versions=[], factor=1)

    def call(operation, *given, **options):
        served.versions.append(current_flash_attention_impl())
        first, *rest = operation(*given, **options)
        is_scaled = served.versions[-1] and operation is emulations.flash_attention_backward
        return first * served.factor if is_scaled else first, *rest

    for name in ("flash_attention_forward", "flash_attention_backward"):
        monkeypatch.setattr(torch.ops.aten, f"_{name}", functools.partial(call, getattr(emulations, name)))
    yield served
    sys.modules.pop("flash_attn_interface", None)
    if current_flash_attention_impl():
        restore_flash_attention_impl()


def test_flash3_serves_both_passes_of_its_layers_and_none_with_dropout(flash3, monkeypatch):
    choose, needs = choose_attention.__wrapped__, AttentionFeatures(8, 8)
    choices = [choose(CPU, torch.float32, replace(needs, dropout=dropout)) for dropout in (False, True)]
    assert [choice.name for choice in choices] == ["flash3", "flash"]
    tree = TokenTree([np.arange(9, dtype=np.int32)])
    query, key, _ = random_inputs(tree)
    flash3.versions.clear()
    for choice in choices:
        query = choice.implementation(query, key, key, tree, AttentionOptions(0.3))
    query.sum().backward()
    assert flash3.versions == ["FA3", None, None, "FA3"]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    assert choose(CPU, torch.float32, needs).name == "flash"


def test_a_flash3_that_fails_its_check_is_switched_off_again(flash3, capsys):
    flash3.factor = 2
    assert choose_attention.__wrapped__(CPU, torch.float32, AttentionFeatures(8, 8)).name == "flash"
    assert current_flash_attention_impl() is None
    assert "flash3 failed its check" in capsys.readouterr().err


@pytest.mark.parametrize(("capability", "is_old"), [((7, 5), True), ((8, 0), False)])
def test_flash_is_not_tried_before_ampere(capability, is_old, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert attention_cuda.predates_flash() == is_old


def test_the_check_notices_dropout_that_is_ignored_or_not_replayed(emulated):
    def without(*given):
        return fusion_attention(*given[:-1], replace(given[-1], dropout=0.0))

    def drawn_twice(*given):
        backward = fusion_attention(*given)
        return backward + (fusion_attention(*given) - backward).detach()

    for kernel, message in ((without, "ignores dropout"), (drawn_twice, "differs")):
        with pytest.raises(ValueError, match=message):
            check_kernel(kernel, CPU, torch.float32, AttentionFeatures(8, 8, dropout=True))


@pytest.mark.parametrize(
    ("device", "dtype", "extra", "name"),
    [
        pytest.param("npu", torch.bfloat16, {}, "npu_fusion", marks=pytest.mark.npu),
        pytest.param("npu", torch.float16, {"dropout": 1e-9}, "npu_fusion", marks=pytest.mark.npu),
    ],
)
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("causal", [True, False])
def test_the_devices_kernel_is_used_and_matches_the_reference(device, dtype, extra, name, window, causal):
    tree, options = branching_tree(device, causal), AttentionOptions(0.125, window, **extra)
    inputs = [torch.randn(len(tree), heads, 64, device=device, dtype=dtype).requires_grad_() for heads in (4, 2, 2)]
    assert (
        choose_attention(inputs[0].device, dtype, AttentionFeatures.of(inputs[0], inputs[2], tree, options)).name
        == name
    )
    actual = tree_attention(*inputs, tree, options)
    expected = reference_attention(*(tensor.float() for tensor in inputs), tree, options).to(dtype)
    require_close(with_gradients(actual, inputs), with_gradients(expected, inputs), dtype)
