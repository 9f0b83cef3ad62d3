"""Speeds up linear layers on the few rows of a decoding step, on CPU."""

import torch
from torch import Tensor
from torch.nn.functional import linear

_MOST_ROWS = 256


def thin_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `linear`, for few rows as the weight times their transpose, which spares the BLAS from repacking it."""
    is_plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.ndim == 2 and weight.dtype == input.dtype
    is_thin = input.shape[-1] < input.numel() <= _MOST_ROWS * input.shape[-1]
    if not (is_plain and is_thin and input.is_cpu and weight.is_contiguous()):
        return linear(input, weight, bias)
    # A matrix's `contiguous` would transpose it on one thread, and that of a batch does not.
    output = torch.mm(weight, input.reshape(-1, input.shape[-1]).T)[None].mT.contiguous().view(*input.shape[:-1], -1)
    return output if bias is None else output.add_(bias)
