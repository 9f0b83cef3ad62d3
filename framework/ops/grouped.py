"""Multiplies groups of rows, each with a matrix of its own, as the experts of a mixture do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from framework.core.private.transformers_names import grouped_mm
from framework.ops.grouped_npu import npu_grouped_product, takes_matrices

# torch's grouped product needs every row of a matrix to start at a multiple of this many bytes.
_ALIGNMENT = 16


def grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Return each group of `rows` times its matrix, as (rows, outputs), in the dtype that both have.

    Args:
        rows: (rows, inputs) Sorted by group.
        matrices: (groups, inputs, outputs)
        ends: (groups,) The index after each group's last row, in int32. The last is the number of rows.
    """
    from transformers.integrations import moe  # noqa: F401 (It registers the fallback below.)

    if takes_matrices(matrices):
        return npu_grouped_product(rows, matrices, ends)
    if any(size * rows.dtype.itemsize % _ALIGNMENT for size in matrices.shape[1:]):
        return torch.ops.transformers.grouped_mm_fallback(rows, matrices, ends)
    return grouped_mm(rows, matrices, ends)


def grouped_low_rank_product(rows: Tensor, down: Tensor, up: Tensor, scale: float, ends: Tensor) -> Tensor:
    """Return `grouped_product(rows, scale * down @ up, ends)`, without forming those matrices or their gradients.

    `down` is (groups, inputs, rank) and `up` is (groups, rank, outputs). Both are cast to the dtype of `rows`.
    """
    padding = -up.shape[1] % (_ALIGNMENT // rows.dtype.itemsize)
    down = _row_major(F.pad(down.to(rows.dtype), (0, padding)))
    up = _row_major(F.pad(up.to(rows.dtype), (0, 0, 0, padding)))
    return grouped_product(grouped_product(rows, down, ends) * scale, up, ends)


def _row_major(matrices: Tensor) -> Tensor:
    """The compiler drops a plain `contiguous`, and would give the grouped product a layout that it refuses."""
    _, rows, columns = matrices.shape
    return matrices.contiguous().as_strided(matrices.shape, (rows * columns, columns, 1))
