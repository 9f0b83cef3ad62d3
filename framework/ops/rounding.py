"""Rounds to half precision without losing updates that are smaller than its resolution.

The values that a dtype can hold form a *grid*, and the values that round to one of them form its *cell*. Published
weights lie on the grid of bf16 or fp16, so rounding to nearest takes every update of under half a cell back to nothing.
Adding noise of one cell's width first, which is called dithering, makes the rounding right on average.
"""

import functools
import zlib

import numpy as np
import torch
from torch import Tensor

# How many of the lowest bits of an fp32 value each dtype lacks.
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
# The noise repeats after this many entries. It is a prime, so that it never lines up with a matrix's rows.
_PERIOD = 1_000_003
_SAMPLED_ENTRIES = 65_536
_PARTS_OF_A_CELL = 16
# Evenly spread values exceed this chi-square, of 15 degrees of freedom, about twice in a million times.
_MOST_CHI_SQUARE = 55
# 2**16 over the golden ratio, whose multiples are spread evenly over 16 bits.
_SPREADING_FACTOR = 40_503


def sample_of(weight: Tensor) -> Tensor:
    """Return a copy of some evenly spaced rows of `weight`, flat, in fp32 and on the host."""
    rows = weight.detach().reshape(-1, weight.shape[-1] if weight.ndim else 1)
    step = max(1, weight.numel() // _SAMPLED_ENTRIES)
    return rows[::step].to("cpu", torch.float32, copy=True).flatten()


def lies_on_grid(values: Tensor, dtype: torch.dtype) -> bool:
    """Return whether `dtype` holds all of these fp32 values exactly."""
    return values.to(dtype).float().equal(values)


def clusters_at_grid(values: Tensor, dtype: torch.dtype) -> bool:
    """Return whether these fp32 values are spread unevenly within their cells, so that rounding to nearest is biased.

    That is so for weights that were once in half precision and have moved little since. Zeros are left out.
    """
    bits = values[values != 0].view(torch.int32)
    if len(bits) == 0:
        return False
    part_width = 2 ** _DROPPED_BITS[dtype] // _PARTS_OF_A_CELL
    parts = (bits + part_width // 2) // part_width % _PARTS_OF_A_CELL
    expected = len(bits) / _PARTS_OF_A_CELL
    counts = parts.bincount(minlength=_PARTS_OF_A_CELL)
    return float((counts - expected).square().sum()) / expected > _MOST_CHI_SQUARE


def dithered(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Return an fp32 copy of `weight` with each entry moved by less than half a cell of `dtype`.

    An entry on the grid still rounds to itself. The noise follows from `name`, `dtype` and the entry's index alone.
    """
    result = weight.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    start = zlib.crc32(f"{name} {dtype}".encode()) % _PERIOD
    noise = _noise(result.device)[start : start + _PERIOD]
    for part in result.view(-1).split(_PERIOD):
        part.copy_(_shifted(part, noise[: len(part)], dtype))
    return result


def round_keeping_updates(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Return `weight` in `dtype`: rounded stochastically where that is needed to keep updates, and else to nearest."""
    weight = weight.detach()
    if dtype in _DROPPED_BITS and weight.dtype != dtype and clusters_at_grid(sample_of(weight), dtype):
        weight = dithered(weight, dtype, name)
    return weight.to(dtype)


def round_sum(total: Tensor, dtype: torch.dtype) -> Tensor:
    """Return in `dtype` the fp32 sum of an activation on that grid and a small term, which is kept on average.

    The noise is a hash of each entry's value and column, so no generator is drawn from. Gradients pass unchanged.
    """
    return _RoundSum.apply(total, dtype)


class _RoundSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, total: Tensor, dtype: torch.dtype) -> Tensor:
        cells = (total.view(torch.int32) + 2 ** (_DROPPED_BITS[dtype] - 1)) >> _DROPPED_BITS[dtype]
        columns = torch.arange(total.shape[-1], dtype=torch.int32, device=total.device)
        noise = ((cells + 257 * columns) & 0x7FFF) * _SPREADING_FACTOR & 0xFFFF
        return _shifted(total, noise, dtype).to(dtype)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.float(), None


def _shifted(values: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Move fp32 `values` by `noise` of 16 bits. Counted in a value's own bits, all cells have the same width."""
    reach = 2 ** (_DROPPED_BITS[dtype] - 1) - 1
    shifts = ((noise - 2**15) >> (16 - _DROPPED_BITS[dtype])).clamp(min=-reach)
    moved = (values.view(torch.int32) + shifts).view(torch.float32)
    # Below the smallest normal number, the cells are wider than the bits say, and far finer than any update.
    return torch.where(values.abs() >= torch.finfo(dtype).smallest_normal, moved, values)


@functools.cache
def _noise(device: torch.device) -> Tensor:
    """Return two periods of noise. NumPy promises that this generator's stream never changes."""
    period = np.random.RandomState(0).randint(2**16, size=_PERIOD, dtype=np.int32)
    return torch.from_numpy(np.tile(period, 2)).to(device)
