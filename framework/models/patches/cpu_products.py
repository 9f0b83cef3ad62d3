"""Lets oneDNN multiply large fp32 matrices on AMD's processors, where it is about twice as fast as torch's choice.

torch gives fp32 products to Intel's MKL, which leaves AVX-512 unused on other makers' processors. Its own switch to
oneDNN also allows rounding to bf16, and slows the small products inside attention. So the CPU kernels of `mm` and
`addmm` are replaced, which covers every layer, its backward pass and compiled code at once.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framework.core import Model
from framework.core.private import torch_names
from framework.core.runtime.device import Runtime, is_mkl_slow

# A call from Python takes about as long as MKL needs for this many multiplications.
_FEWEST_MULTIPLICATIONS = 2**21
# Reading a matrix takes as long as multiplying it with this many rows.
_ROWS_PER_READ = 32
# oneDNN copies a transposed left factor, which only pays if the result has this many columns.
_COLUMNS_PER_COPY = 64
# The layers of a narrower model would only pay for the detour through Python.
_NARROWEST_MODEL = 256


def speed_up_products(model: Model, runtime: Runtime) -> None:
    """Use oneDNN for the rest of the process, if this model gains from it on this machine."""
    is_wide = any(weight.ndim == 2 and min(weight.shape) >= _NARROWEST_MODEL for weight in model.parameters())
    if runtime.device.type == "cpu" and is_wide and is_mkl_slow():
        replace_products()


@functools.cache  # The kernels last as long as the library, and must not change while another thread calls them.
def replace_products() -> torch.library.Library:
    """Replace the kernels, and return the library that holds the new ones."""
    library = torch.library.Library("aten", "IMPL")
    kernels: dict[str, Callable[..., Tensor | None]] = {
        "mm": _mm,
        "mm.out": _mm,
        "addmm": _addmm,
        "addmm.out": _addmm,
        "addmm_": _addmm_in_place,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            stock = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(name, functools.partial(_or_stock, kernel, stock), "CPU", with_keyset=True)
    return library


def _or_stock(kernel: Callable[..., Tensor | None], stock: Any, keys: object, *tensors: Tensor, **options: Any) -> Any:
    result = kernel(*tensors, **options)
    return stock.call_boxed(keys, *tensors, **options) if result is None else result


def _mm(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor | None:
    if not _suits(left, right, out):
        return None
    product = _product(left, right, None)
    return product if out is None else out.copy_(product)


def _addmm(
    addend: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1, out: Tensor | None = None
) -> Tensor | None:
    if beta != 1 or alpha != 1 or addend.dtype != torch.float32 or not _suits(left, right, out):
        return None
    if addend.shape == right.shape[1:]:
        total = _product(left, right, addend.contiguous())
        return total if out is None else out.copy_(total)
    if addend.shape != (len(left), right.shape[1]):
        return None
    product = _product(left, right, None)
    return torch.add(product, addend, out=product if out is None else out)


def _addmm_in_place(total: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor | None:
    return _addmm(total, left, right, beta, alpha, out=total)


def _suits(left: Tensor, right: Tensor, out: Tensor | None) -> bool:
    """Return whether oneDNN is faster for this product. A faulty call is left to torch, which says what is wrong."""
    if not (left.dtype is right.dtype is torch.float32 and left.ndim == right.ndim == 2):
        return False
    rows, inner = left.shape
    columns = right.shape[1]
    work = max(rows, _ROWS_PER_READ) * inner * max(columns, _ROWS_PER_READ)
    if work < _FEWEST_MULTIPLICATIONS or inner != right.shape[0] or not rows * columns:
        return False
    if out is not None and (out.shape != (rows, columns) or out.dtype != torch.float32):
        return False
    # On a right factor with gaps, oneDNN falls back to a loop that is hundreds of times slower.
    is_dense = right.is_contiguous() or right.stride() == (1, inner)
    return is_dense and (columns >= _COLUMNS_PER_COPY or left.is_contiguous())


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return torch_names.onednn_linear(left, right.t(), bias, "none", [], "")
