"""The grouped matrix product on Ascend, with `npu_grouped_matmul`.

torch's own product reads the groups' ends on the host there, and launches one product for each group. Ascend's kernel
has no gradient formula, and its use for the matrices' gradient is not in torch-npu's manual, so both are checked first.
"""

import functools

import torch
from torch import Tensor

from framework.ops.autograd import Context
from framework.ops.kernel_choice import KernelChoice, first_that_passes, require_close

# These are values of the kernel's `group_type`, which is the axis that the groups divide.
_BY_ROWS = 0
_BY_INNER_AXIS = 2
# These values of `split_item` both ask for a single output tensor.
_ONE_OUTPUT = {_BY_ROWS: 2, _BY_INNER_AXIS: 3}
_MOST_GROUPS = 1024
_MOST_COLUMNS = 65535


def takes_matrices(matrices: Tensor) -> bool:
    """Return whether these (groups, inputs, outputs) are on an NPU, and within the limits of its kernel."""
    groups, inputs, outputs = matrices.shape
    return matrices.device.type == "npu" and groups <= _MOST_GROUPS and max(inputs, outputs) <= _MOST_COLUMNS


@torch.library.custom_op("espalier::npu_grouped_product", mutates_args=())
def npu_grouped_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Return `grouped_product(rows, matrices, ends)`, with one launch and without waiting for the device."""
    return _choose(rows.device, rows.dtype).forward(rows, matrices, ends)


@torch.library.custom_op("espalier::npu_grouped_matrix_gradient", mutates_args=())
def _matrix_gradient(rows: Tensor, upstream: Tensor, ends: Tensor) -> Tensor:
    return _choose(rows.device, rows.dtype).matrix_gradient(rows, upstream, ends)


@npu_grouped_product.register_fake
def _empty_product(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


@_matrix_gradient.register_fake
def _empty_matrix_gradient(rows: Tensor, upstream: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(ends.shape[0], rows.shape[1], upstream.shape[1])


def _save_inputs(ctx: Context[None], inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Context[None], upstream: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    rows, matrices, ends = ctx.saved_tensors
    d_rows = npu_grouped_product(upstream, matrices.mT, ends) if ctx.needs_input_grad[0] else None
    d_matrices = _matrix_gradient(rows, upstream, ends) if ctx.needs_input_grad[1] else None
    return d_rows, d_matrices, None


npu_grouped_product.register_autograd(_backward, setup_context=_save_inputs)


class _Products:
    """The two products that a forward and a backward pass need, as a loop over the groups."""

    def forward(self, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        groups = rows.tensor_split(ends[:-1].tolist())
        return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])

    def matrix_gradient(self, rows: Tensor, upstream: Tensor, ends: Tensor) -> Tensor:
        cuts = ends[:-1].tolist()
        pairs = zip(rows.tensor_split(cuts), upstream.tensor_split(cuts), strict=True)
        return torch.stack([group.T @ gradient for group, gradient in pairs])


class _FusedProducts(_Products):
    def forward(self, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        # The kernel reads transposed matrices in place.
        dense = matrices if matrices.mT.is_contiguous() else matrices.contiguous()
        return _call_kernel(rows.contiguous(), dense, ends, _BY_ROWS)

    def matrix_gradient(self, rows: Tensor, upstream: Tensor, ends: Tensor) -> Tensor:
        return _call_kernel(rows.contiguous().T, upstream.contiguous(), ends, _BY_INNER_AXIS)


def _call_kernel(left: Tensor, right: Tensor, ends: Tensor, axis: int) -> Tensor:
    import torch_npu

    (output,) = torch_npu.npu_grouped_matmul(
        [left], [right], group_list=ends.long(), split_item=_ONE_OUTPUT[axis], group_type=axis, group_list_type=0
    )
    return output


@functools.cache
def _choose(device: torch.device, dtype: torch.dtype) -> _Products:
    check = functools.partial(_check, device=device, dtype=dtype)
    fused = KernelChoice("npu_grouped_matmul", "", _FusedProducts())
    return first_that_passes([fused], KernelChoice("a loop", "", _Products()), check, device).implementation


def _check(products: _Products, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the products are the loop's, also with transposed matrices and with groups that have no rows."""
    generator = torch.Generator().manual_seed(0)
    shapes = (40, 32), (5, 32, 48), (40, 48)
    rows, matrices, upstream = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    ends = torch.tensor([0, 7, 7, 8, 40], dtype=torch.int32, device=device)

    def results(of: _Products) -> list[Tensor]:
        return [
            of.forward(rows, matrices, ends),
            of.forward(upstream, matrices.mT, ends),
            of.matrix_gradient(rows, upstream, ends),
        ]

    require_close(results(products), results(_Products()), dtype)
