"""Knows where an installed flash-linear-attention may refuse to run, so that the run can say what to install."""

import re
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

import torch

from framework.models.patches.scans import ScanKind

# From the first of these versions up to the second, Triton compiles wrong gradients for one kernel on Hopper.
_FIRST_FAULTY_TRITON = (3, 4, 0)
_FIRST_FIXED_TRITON = (3, 7, 1)


def triton_advice(kind: ScanKind, device: torch.device) -> str | None:
    """Return what to install, if flash-linear-attention may raise in the backward pass of such a scan.

    Whether it does depends on its release. Some refuse the gated delta rule and Mamba-2, and others only Mamba-2.
    """
    if not kind.has_scalar_gate or device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        return None
    if find_spec("tilelang") is not None:  # It then takes that kernel from there.
        return None
    try:
        triton = version("triton")
    except PackageNotFoundError:
        return None
    numbers = tuple(int(number) for number in re.findall(r"\d+", triton)[:3])
    if not _FIRST_FAULTY_TRITON <= numbers < _FIRST_FIXED_TRITON:
        return None
    return (
        f"flash-linear-attention refuses Triton {triton} on a Hopper GPU, so the recurrent layers run in plain torch, "
        "which is much slower. It works with Triton 3.7.1 or later, which comes with torch 2.12.1 or later, and with "
        "any Triton if tilelang and nvcc are installed."
    )
