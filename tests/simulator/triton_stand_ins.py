"""Computes on the host what our Triton kernels compute. Their interpreter is too slow to train, and has no bf16."""

from types import ModuleType

import torch

from tests.simulator import counters
from tests.simulator.host_views import dtype_name, on_host, require_on_device


class EmulatedKernel:
    """Is launched as a Triton kernel is, with `kernel[grid](...)`.

    Attributes:
        real: The Triton kernel that it stands for.
    """

    def __init__(self, real, emulation):
        self.real = real
        self._emulation = emulation

    def __getitem__(self, grid):
        def launch(*arguments, num_warps=None, **constants):
            tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
            require_on_device(*tensors)
            if not all(tensor.is_contiguous() for tensor in tensors):
                raise RuntimeError(f"{self.real.__name__} takes no strides, and was given a tensor that needs them.")
            counters.add_launch(f"triton {self.real.__name__}", dtype_name(tensors[0]))
            self._emulation(grid, *map(on_host, arguments), **constants)

        return launch


def replace_head_kernels(module: ModuleType) -> None:
    """Put emulations in the place of the kernels in `framework.ops.head_kernels`."""
    module.softmax_kernel = EmulatedKernel(module.softmax_kernel, _softmax)
    module.gradient_kernel = EmulatedKernel(module.gradient_kernel, _gradient)


def _softmax(grid, products, bias, labels, label_logits, max_logits, sum_exps, size, offset, scale, cap, **constants):
    if (grid[0], size) != products.shape:
        raise RuntimeError("softmax_kernel needs one program for each row of the products.")
    logits = _logits(products, bias, scale, cap, constants)
    is_label = torch.arange(size) == labels[:, None] - offset
    at_label = logits.where(is_label, 0).sum(1, keepdim=True)
    label_logits.copy_(at_label.where(is_label.any(1, keepdim=True), torch.nan))
    max_logits.copy_(logits.amax(1, keepdim=True))
    sum_exps.copy_((logits - max_logits).exp().sum(1, keepdim=True))


def _gradient(grid, products, bias, labels, upstream, max_logits, sum_exps, size, offset, scale, cap, **constants):
    if (grid[0], size) != products.shape or grid[1] * constants["BLOCK"] < size:
        raise RuntimeError("gradient_kernel needs one program for each block of each row of the products.")
    logits = _logits(products, bias, scale, cap, constants)
    is_label = torch.arange(size) == labels[:, None] - offset
    gradient = (is_label.float() - (logits - max_logits).exp() / sum_exps) * scale * upstream.view(-1, 1)
    if constants["HAS_CAP"]:
        gradient *= 1 - (logits / cap).square()
    products.copy_(gradient)


def _logits(products, bias, scale, cap, constants):
    logits = products.float()
    if constants["HAS_BIAS"]:
        logits = logits + bias.float()
    logits = logits * scale
    if constants["HAS_CAP"]:
        logits = cap * (logits / cap).tanh()
    return logits
