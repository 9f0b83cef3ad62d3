"""Rounding keeps updates far below half a cell, and leaves alone what needs no help."""

import pytest
import torch

from framework.ops.rounding import dithered, round_keeping_updates, round_sum

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def on_grid(dtype, shape=(600, 2000)):
    return (0.05 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(dtype).float()


def small_update(base, dtype, share=0.02):
    """Adam's first steps move every entry alike, here by `share` of a typical cell."""
    signs = torch.randn(base.shape, generator=torch.Generator().manual_seed(1)).sign()
    return signs * share * 0.03 * torch.finfo(dtype).eps


def kept(rounded, base, update):
    return float(((rounded.double() - base) * update).sum() / update.double().square().sum())


@HALVES
def test_every_value_on_the_grid_rounds_to_itself_after_dithering(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = every[every.isfinite()].repeat(40)
    moved = dithered(values, dtype, "weight")
    assert moved.to(dtype).view(torch.int16).equal(values.view(torch.int16))
    assert (moved != values.float()).float().mean() > 0.9


@HALVES
@pytest.mark.parametrize("share", [0.02, 0.25, 0.4, 1.3, 30])
def test_an_update_of_any_size_is_kept_on_average(dtype, share):
    base = on_grid(dtype)
    update = small_update(base, dtype, share)
    assert kept(round_keeping_updates(base + update, dtype, "weight"), base, update) == pytest.approx(1, abs=0.04)
    assert kept((dithered(base, dtype, "weight") + update).to(dtype), base, update) == pytest.approx(1, abs=0.04)
    if share == 0.02:
        assert kept((base + update).to(dtype), base, update) < 0.1


def test_an_update_that_was_kept_in_fp16_is_neither_lost_nor_amplified_in_bf16():
    base = on_grid(torch.bfloat16)
    update = small_update(base, torch.float16, 0.2)
    trained = (dithered(base, torch.float16, "weight") + update).half()
    assert kept(round_keeping_updates(trained, torch.bfloat16, "weight"), base, update) == pytest.approx(1, abs=0.04)


@HALVES
def test_weights_that_were_never_in_half_precision_are_rounded_to_nearest(dtype):
    weight = on_grid(torch.float32)
    assert round_keeping_updates(weight, dtype, "weight").equal(weight.to(dtype))


def test_the_noise_follows_from_the_name_and_the_index_alone():
    base = on_grid(torch.bfloat16, (30, 40))
    torch.manual_seed(1)
    first = dithered(base, torch.bfloat16, "up")
    torch.manual_seed(2)
    assert dithered(base.T.contiguous().T, torch.bfloat16, "up").equal(first)
    assert not dithered(base, torch.bfloat16, "down").equal(first)


@HALVES
def test_a_sum_keeps_its_small_term_its_gradient_and_its_special_values(dtype):
    base = on_grid(dtype)
    update = small_update(base, dtype).requires_grad_()
    assert round_sum(base, dtype).equal(base.to(dtype))
    total = round_sum(base + update, dtype)
    assert kept(total.detach(), base, update.detach()) == pytest.approx(1, abs=0.04)
    assert torch.autograd.grad(total, update, base.to(dtype))[0].equal(base)
    special = torch.tensor([0.0, -0.0, torch.nan]).repeat(100)
    torch.testing.assert_close(round_sum(special, dtype), special.to(dtype), equal_nan=True, rtol=0, atol=0)
