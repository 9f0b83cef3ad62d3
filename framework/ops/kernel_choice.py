"""Chooses an operation's implementation. A fast one is used only after it has matched the reference on the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.core import first_line, warn
from framework.core.runtime.device import keeping_random_state
from framework.core.runtime.true_fp32 import true_fp32

# Each bounds the error relative to a tensor's norm, at a few times the dtype's rounding error.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class KernelChoice:
    """Names one implementation of an operation.

    Attributes:
        name: The name that is shown to the user.
        reason: Why it is used, which is shown beside the name.
        implementation: The function or class that does the work, or None if the choice is only reported.
    """

    name: str
    reason: str
    implementation: Any


def first_that_passes(
    fast: Sequence[KernelChoice], plain: KernelChoice, check: Callable[[Any], None], device: torch.device
) -> KernelChoice:
    """Return the first of the `fast` choices that passes `check`, or else `plain`. Each failure gives a warning.

    Args:
        fast: The candidates, best first.
        plain: The fallback, which is not checked.
        check: Takes an implementation, and raises if it fails or differs from the reference.
        device: The device on which `check` runs.
    """
    for choice in fast:
        try:
            with _isolated_from_caller(device):
                check(choice.implementation)
        except Exception as error:  # Compilers, drivers and kernels fail in any number of ways.
            warn(f"{choice.name} failed its check on this device ({first_line(error)}), and is not used.")
            plain = KernelChoice(plain.name, f"{choice.name} failed its check", plain.implementation)
        else:
            return choice
    return plain


def require_close(actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Raise ValueError unless each `actual` tensor is within `dtype`'s tolerance of the `expected` one."""
    for result, reference in zip(actual, expected, strict=True):
        reference = reference.detach().float()
        error = float((result.detach().float() - reference).norm() / reference.norm())
        if not error <= TOLERANCES[dtype]:  # Written this way, a NaN fails too.
            raise ValueError(f"it differs from the reference by {error:.2%}")


def with_gradients(output: Tensor, inputs: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
    """Return `output`, followed by the gradient of each of `inputs` when `upstream` is that of `output`."""
    return [output, *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]


@contextmanager
def _isolated_from_caller(device: torch.device) -> Iterator[None]:
    """Run a check outside the caller's autograd, autocast, TF32 and random state.

    The first check may happen inside a training step, which must neither record its work nor lose random numbers to it.
    """
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        true_fp32(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        keeping_random_state(device),
    ):
        yield
