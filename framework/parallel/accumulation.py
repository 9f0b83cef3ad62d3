"""Adds a pass's gradients of an adapter to the earlier passes' in a few launches, where autograd takes one for each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def adding_gradients_together(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Set the present gradients of `parameters` aside, and add the block's to them, in place, when it ends.

    Both sets exist for a moment, so this is for small parameters only.
    """
    earlier = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    for parameter in earlier:
        parameter.grad = None
    try:
        yield
    finally:
        fresh = {parameter: parameter.grad for parameter in earlier if parameter.grad is not None}
        for parameter, total in earlier.items():
            parameter.grad = total
    if fresh:
        torch._foreach_add_([earlier[parameter] for parameter in fresh], list(fresh.values()))
