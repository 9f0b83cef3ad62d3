"""A fast form of an operation is used only after it has matched the plain one on the real device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.core.console import warn
from framework.core.errors import first_line

# Relative to a tensor's norm: a few times the rounding of each dtype.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class KernelChoice:
    name: str
    reason: str
    form: Any


def first_that_passes(
    fast: Sequence[KernelChoice], plain: KernelChoice, check: Callable[[Any], None], device: torch.device
) -> KernelChoice:
    """`check` raises if a form fails or differs."""
    for choice in fast:
        try:
            with _apart(device):
                check(choice.form)
        except Exception as error:  # Compilers, drivers and kernels fail in any number of ways.
            warn(f"{choice.name} failed its check on this device ({first_line(error)}), and is not used.")
            plain = KernelChoice(plain.name, f"{choice.name} failed its check", plain.form)
        else:
            return choice
    return plain


def require_close(actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    for ours, theirs in zip(actual, expected, strict=True):
        error = float((ours.detach().float() - theirs.detach().float()).norm() / theirs.detach().float().norm())
        if not error <= _TOLERANCES[dtype]:
            raise ValueError(f"it differs from the reference by {error:.2%}")


@contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    """The first call may come from inside a step, which must not record this work or lose random numbers to it."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
    ):
        yield
