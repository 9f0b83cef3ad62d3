"""Speeds up linear layers on the few rows of a decoding step, on CPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MOST_ROWS = 64


class ThinProducts(TorchFunctionMode):
    """Computes `linear` as the weight times the transposed input, which spares the BLAS from repacking the weight."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is not F.linear or kwargs or not _is_thin(*args[:2]):
            return func(*args, **(kwargs or {}))
        inputs, weight = args[:2]
        bias = args[2] if len(args) == 3 else None
        output = (weight @ inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous().view(*inputs.shape[:-1], -1)
        return output if bias is None else output.add_(bias)


def _is_thin(inputs: Tensor, weight: Tensor) -> bool:
    is_plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.ndim == 2 and weight.dtype == inputs.dtype
    return is_plain and 1 < inputs.numel() // inputs.shape[-1] <= _MOST_ROWS
