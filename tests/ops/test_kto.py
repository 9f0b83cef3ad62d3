"""Compares the fused KTO loss with its formula and with Liger Kernel."""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from liger_kernel.chunked_loss.kto_loss import LigerFusedLinearKTOFunction, LigerFusedLinearKTOLoss

from framework.ops import FusedLinearKTOFunction, FusedLinearKTOLoss, fused_linear_kto, kto
from tests.support.memory import PeakMemory

TOLERANCES = {torch.float32: {"atol": 1e-5, "rtol": 5e-4}, torch.bfloat16: {"atol": 5e-2, "rtol": 5e-1}}
TRAINED = "_input", "weight", "bias"


def random_inputs(shape, dtype=torch.float32, bias=True, ref_bias=True, ignore_index=-100, device="cpu"):
    """The reference is near the policy, or the sigmoid would saturate and every gradient would pass as zero."""
    rows, positions, width, vocabulary = shape
    torch.manual_seed(0)
    policy = torch.randn(rows, positions, width), torch.randn(vocabulary, width) / width**0.5, torch.randn(vocabulary)
    given = {name: tensor.to(device, dtype).requires_grad_() for name, tensor in zip(TRAINED, policy, strict=True)}
    for name, tensor in zip(("ref_input", "ref_weight", "ref_bias"), policy, strict=True):
        given[name] = (tensor.detach() * (1 + 0.1 * torch.randn_like(tensor))).to(device, dtype)
    target = torch.randint(vocabulary, (rows, positions))
    target[:, 1:][torch.rand(rows, positions - 1) < 0.3] = ignore_index
    target[:, 0] = 1
    given |= {"target": target.to(device), "preference_labels": torch.arange(rows, device=device) % 2 == 0}
    given |= {"kl": torch.tensor([0.3], device=device), "ignore_index": ignore_index}
    return given | {name: None for name, kept in (("bias", bias), ("ref_bias", ref_bias)) if not kept}


def plain(target, preference_labels, kl, ignore_index, average_log_prob=False, **heads):
    """Compute the loss and the six sums from the formula, in float64."""

    def scores(hidden, weight, bias):
        logits = F.linear(hidden.double(), weight.double(), None if bias is None else bias.double())
        losses = F.cross_entropy(logits.flatten(0, 1), target.flatten(), ignore_index=ignore_index, reduction="none")
        labels = (target != ignore_index).sum(1).clamp(min=1)
        return -losses.view_as(target).sum(1) / (labels if average_log_prob else 1), logits.sum((1, 2))

    logps, logits = scores(*(heads[name] for name in TRAINED))
    ratios = logps - scores(heads["ref_input"], heads["ref_weight"], heads["ref_bias"])[0]
    losses = 1 - torch.where(preference_labels, torch.sigmoid(0.1 * (ratios - kl)), torch.sigmoid(0.1 * (kl - ratios)))
    sums = [
        values[rows].sum()
        for values in (logps, logits, 0.1 * ratios)
        for rows in (preference_labels, ~preference_labels)
    ]
    return losses.mean(), sums


def outputs_and_gradients(function, given, factor=1.0):
    loss, sums = function(**given)
    trained = [given[name] for name in TRAINED if given[name] is not None and given[name].requires_grad]
    return [tensor.detach().float() for tensor in (loss, *sums, *torch.autograd.grad(factor * loss, trained))]


def assert_matches_plain(given, factor=1.0):
    actual, expected = (
        outputs_and_gradients(fused_linear_kto, given, factor),
        outputs_and_gradients(plain, given, factor),
    )
    dtype = given["_input"].dtype
    torch.testing.assert_close(actual, expected, **TOLERANCES[dtype])
    # Gradients are small enough for `atol` alone to pass them.
    for gradient, reference in zip(actual[7:], expected[7:], strict=True):
        assert (gradient - reference).norm() < (1e-4 if dtype == torch.float32 else 2e-2) * reference.norm()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", [(8, 128, 1024, 4096), (3, 47, 31, 123), (2, 2, 8, 8)], ids=str)
def test_loss_sums_and_gradients(shape, dtype, device):
    cases = list(itertools.product([True, False], [True, False], [-100, 42], [True, False]))
    if shape[2] > 100:  # Each value of each option, which is all that a CPU without bf16 has time for.
        cases = [cases[0], cases[-1]]
    for bias, ref_bias, ignore_index, average in cases:
        given = random_inputs(shape, dtype, bias, ref_bias, ignore_index, device)
        assert_matches_plain(given | {"average_log_prob": average})


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("group_tokens", [1, 25, 10**6])
def test_rows_without_labels_in_any_grouping(group_tokens, average, monkeypatch):
    monkeypatch.setattr(kto, "CPU_GROUP_BYTES", group_tokens * 4 * 50)
    given = random_inputs((7, 15, 8, 50)) | {"average_log_prob": average, "kl": torch.linspace(0, 1, 7)}
    given["target"][[0, 3, 6]] = -100
    assert_matches_plain(given, factor=0.25)


def test_no_label_at_all():
    given = random_inputs((2, 3, 4, 5)) | {"average_log_prob": True, "kl": None}
    given["target"][:] = -100
    loss, *_, d_input, d_weight, d_bias = outputs_and_gradients(fused_linear_kto, given)
    assert loss == 0.5
    assert not any(gradient.any() for gradient in (d_input, d_weight, d_bias))


def test_a_frozen_head():
    given = random_inputs((3, 5, 4, 9), bias=False)
    given["weight"].requires_grad_(False)
    assert_matches_plain(given)


def test_the_signatures_are_ligers():
    def listed(function):
        found = inspect.signature(function).parameters.values()
        return [(parameter.name, parameter.default) for parameter in found if parameter.name not in ("ctx", "self")]

    assert listed(FusedLinearKTOLoss) == listed(LigerFusedLinearKTOLoss)
    assert listed(FusedLinearKTOLoss.forward) == listed(LigerFusedLinearKTOLoss.forward)
    for function in (FusedLinearKTOFunction.forward, fused_linear_kto):
        assert listed(function) == listed(LigerFusedLinearKTOFunction.forward)


@pytest.mark.parametrize("options", [{}, {"use_ref_model": True}, {"use_ref_model": True, "average_log_prob": True}])
def test_the_module_is_a_drop_in_for_ligers(options):
    def through(module):
        def call(_input, weight, target, ignore_index, **others):
            return module(ignore_index, 0.2, compiled=False, **options)(_input, weight, target, **others)

        return outputs_and_gradients(call, random_inputs((4, 7, 8, 50), ignore_index=42), factor=3.0)

    torch.testing.assert_close(through(FusedLinearKTOLoss), through(LigerFusedLinearKTOLoss), rtol=1e-4, atol=1e-6)


def test_the_function_takes_its_defaults():
    given = random_inputs((4, 7, 8, 50))
    names = "_input", "weight", "target", "preference_labels", "bias", "ref_input", "ref_weight", "ref_bias", "kl"
    actual = outputs_and_gradients(
        lambda **given: FusedLinearKTOFunction.apply(*(given[name] for name in names)), given
    )
    torch.testing.assert_close(actual, outputs_and_gradients(plain, given), **TOLERANCES[torch.float32])


@pytest.mark.slow
def test_memory_is_one_group_of_logits():
    given = random_inputs((16, 64, 4, 100_000))
    with PeakMemory() as memory:
        fused_linear_kto(**given)[0].backward()
    assert memory.peak < given["weight"].nbytes + 1.5 * kto.CPU_GROUP_BYTES < 16 * 64 * 100_000 * 4 / 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ref_weight": None}, "use_ref_model needs ref_input and ref_weight"),
        ({"preference_labels": None}, "one truth value for each of the 2 rows"),
        ({"kl": torch.zeros(3)}, "kl should be one number"),
        ({"target": torch.zeros(6).long()}, r"target \(rows, positions\)"),
        ({"target": torch.full((2, 3), 5)}, "neither ignore_index nor in 0 to 4"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        fused_linear_kto(**random_inputs((2, 3, 4, 5)) | change)
