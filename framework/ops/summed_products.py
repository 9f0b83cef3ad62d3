"""The sum of an adapter's product and its layer's, which is accumulated in fp32 and rounded once."""

import torch
from torch import Tensor

from framework.ops.autograd import Context

# The compiler would turn `addmm_` into a copy and a product, or take it apart and round twice.
_LIBRARY = torch.library.Library("espalier", "FRAGMENT")
_LIBRARY.define("add_product_(Tensor(a!) total, Tensor rows, Tensor matrix) -> ()")


def _add_product(total: Tensor, rows: Tensor, matrix: Tensor) -> None:
    total.addmm_(rows, matrix)


_LIBRARY.impl("add_product_", _add_product, "CompositeExplicitAutograd")
torch.library.register_fake("espalier::add_product_", lambda total, rows, matrix: None, lib=_LIBRARY)


def sum_of_products(narrow: Tensor, up: Tensor, rows: Tensor, weight: Tensor, is_transposed: bool) -> Tensor:
    """Return `narrow @ up.T + rows @ weight`, as (tokens, outputs).

    Args:
        narrow: (tokens, rank)
        up: (outputs, rank)
        rows: (tokens, inputs) It has the dtype of the result, like the two above.
        weight: (inputs, outputs) It may have another dtype. Backward keeps it as it is, and no cast copy.
        is_transposed: Whether `weight` is given as (outputs, inputs), as `nn.Linear` holds it.
    """
    return _SumOfProducts.apply(narrow, up, rows, weight, is_transposed)


class _SumOfProducts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[bool], narrow: Tensor, up: Tensor, rows: Tensor, weight: Tensor, is_transposed: bool
    ) -> Tensor:
        ctx.carried = is_transposed
        ctx.save_for_backward(narrow, up, rows if weight.requires_grad else None, weight)
        matrix = weight.to(rows.dtype)
        total = narrow @ up.T
        torch.ops.espalier.add_product_(total, rows, matrix.T if is_transposed else matrix)
        return total

    @staticmethod
    def backward(ctx: Context[bool], gradient: Tensor) -> tuple[Tensor | None, ...]:
        narrow, up, rows, weight = ctx.saved_tensors
        is_transposed = ctx.carried
        of_narrow = gradient @ up if ctx.needs_input_grad[0] else None
        of_up = gradient.T @ narrow if ctx.needs_input_grad[1] else None
        of_rows = None
        of_weight = None
        if ctx.needs_input_grad[2]:
            matrix = weight.to(gradient.dtype)
            of_rows = gradient @ (matrix if is_transposed else matrix.T)
        if ctx.needs_input_grad[3]:
            of_weight = gradient.T @ rows if is_transposed else rows.T @ gradient
        return of_narrow, of_up, of_rows, of_weight, None
