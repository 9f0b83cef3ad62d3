"""Estimates from the job and the card alone how large a micro-batch must be, and whether compiling pays.

An accelerator idles when the host launches kernels more slowly than it runs them. Nothing here is timed, so the same
job on the same kind of card always gets the same plan.
"""

import math
from dataclasses import dataclass

from framework.core.runtime import distributed
from framework.core.runtime.device import Runtime
from framework.memory.size import ModelSize

_SECONDS_PER_LAUNCH = 12e-6
# The launches of one layer's forward and backward pass.
_EAGER_LAUNCHES = 200
_COMPILED_LAUNCHES = 100
# What an unknown card is taken to do in half precision, and the share of a card's peak that a pass reaches.
_UNKNOWN_PEAK_FLOPS = 100e12
_UTILISATION = 0.4
_FP32_SLOWDOWN = 8
# Compiling takes under a minute the first time and seconds afterwards, and by estimate saves a third or more.
_BREAK_EVEN_SECONDS = 90
# This is about ten minutes on two cores, where compiling saves a tenth.
_BREAK_EVEN_CPU_FLOPS = 6e13
# Below the first, reading the weights takes longer than multiplying with them.
_FEWEST_TOKENS = 1024
_MOST_TOKENS = 65536


@dataclass(frozen=True)
class RunLength:
    """The estimated work of a whole run: the `flops` of all processes together, and its number of `steps`."""

    flops: float = 0.0
    steps: int = 0


def busy_tokens(size: ModelSize, runtime: Runtime) -> int:
    """Return the power of two from which a layer's products take an accelerator twice as long as their launches."""
    flops_per_token = 6 * max(1, size.multiplied) / max(1, size.layers)
    tokens = 2 * _COMPILED_LAUNCHES * _SECONDS_PER_LAUNCH * _flops_per_second(runtime) / flops_per_token
    return min(max(2 ** math.ceil(math.log2(tokens)), _FEWEST_TOKENS), _MOST_TOKENS)


def gains_from_compiling(length: RunLength, size: ModelSize, runtime: Runtime) -> bool:
    """Return whether a run is long enough to make up for compiling its layers."""
    flops = length.flops / distributed.world_size()
    if runtime.device.type == "cpu":
        return flops >= _BREAK_EVEN_CPU_FLOPS
    computing = flops / _flops_per_second(runtime)
    launching = length.steps * size.layers * _EAGER_LAUNCHES * _SECONDS_PER_LAUNCH
    return runtime.device.type == "cuda" and max(computing, launching) >= _BREAK_EVEN_SECONDS


def _flops_per_second(runtime: Runtime) -> float:
    peak = runtime.peak_flops or _UNKNOWN_PEAK_FLOPS
    return _UTILISATION * peak / (_FP32_SLOWDOWN if runtime.precision == "fp32" else 1)
