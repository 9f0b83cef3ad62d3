"""Turns off TF32 for a while. It rounds the inputs of fp32 products to 10 bits, which no check in fp32 would pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def true_fp32() -> Iterator[None]:
    """Compute fp32 products and convolutions in full precision, and then restore the user's settings.

    torch has two sets of switches: `fp32_precision` on a hierarchy of back ends, and the older `allow_tf32` and
    `set_float32_matmul_precision`. Reading an older one raises if the two sets disagree, so both are changed.
    """
    backends: Any = torch.backends
    cudnn = backends.cudnn
    mkldnn = backends.mkldnn
    # Parents come first. A level without a value of its own follows its parent, and is then left alone.
    levels = [backends, cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv]
    before = [level.fp32_precision for level in levels]
    for level in levels:
        if level.fp32_precision != "ieee":
            level.fp32_precision = "ieee"
    older = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(older)
        for level, precision in zip(levels, before, strict=True):
            for value in ("none", precision):  # "none" makes it follow its parent again.
                if level.fp32_precision != precision:
                    level.fp32_precision = value
