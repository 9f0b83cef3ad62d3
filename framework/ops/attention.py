"""Attention over a token tree, in the fastest form that is exact for a layer's options on the device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from framework.core.runtime.device import compute_dtype
from framework.ops.attention_cuda import flex_attention, varlen_attention
from framework.ops.attention_npu import fusion_attention
from framework.ops.attention_plain import AttentionOptions, blockwise_attention, reference_attention
from framework.ops.kernel_choice import KernelChoice, first_that_passes, require_close
from framework.ops.tree import TokenTree

Kernel = Callable[[Tensor, Tensor, Tensor, TokenTree, AttentionOptions], Tensor]


@dataclass(frozen=True)
class AttentionFeatures:
    """What decides which kernels can serve a layer."""

    width: int
    value_width: int
    causal: bool = True
    window: bool = False
    softcap: bool = False
    sinks: bool = False
    dropout: bool = False

    @classmethod
    def of(cls, query: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> "AttentionFeatures":
        given = (option is not None for option in (options.window, options.softcap, options.sinks))
        return cls(query.shape[-1], value.shape[-1], tree.causal, *given, options.dropout > 0)  # type: ignore[call-arg]


def tree_attention(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
    dtype = compute_dtype(query)
    kernel = choose_attention(query.device, dtype, AttentionFeatures.of(query, value, tree, options)).implementation
    return kernel(query.to(dtype), key.to(dtype), value.to(dtype), tree, options)


def candidates(kind: str, dtype: torch.dtype, needs: AttentionFeatures) -> list[KernelChoice]:
    """The kernels of a kind of device that take these options, the fastest first."""
    is_plain = not needs.softcap and not needs.sinks and needs.width == needs.value_width
    takes_flash = is_plain and dtype != torch.float32 and needs.width <= 256 and needs.width % 8 == 0
    offers = [
        (kind == "cuda" and takes_flash, "flash", "one variable-length call takes the whole tree", varlen_attention),
        (kind == "cuda" and not needs.dropout, "flex", "flash does not take these layers here", flex_attention),
        (kind == "npu" and is_plain, "npu_fusion", "one variable-length call takes the whole tree", fusion_attention),
    ]
    return [KernelChoice(*offer) for applies, *offer in offers if applies]  # type: ignore[arg-type]


@functools.cache
def choose_attention(device: torch.device, dtype: torch.dtype, needs: AttentionFeatures) -> KernelChoice:
    reason = "a CPU has no variable-length kernel" if device.type == "cpu" else "no fused kernel takes these layers"
    check = functools.partial(check_kernel, device=device, dtype=dtype, needs=needs)
    return first_that_passes(
        candidates(device.type, dtype, needs), KernelChoice("blockwise", reason, blockwise_attention), check, device
    )


def check_kernel(kernel: Kernel, device: torch.device, dtype: torch.dtype, needs: AttentionFeatures) -> None:
    """Raise unless `kernel` gives the reference's outputs and gradients on a tree that spans several of its tiles."""
    ids = np.arange(300, dtype=np.int32)
    tree = TokenTree(
        [ids[:140], np.r_[ids[:30], ids[200:290]], np.r_[ids[:3], ids[150:152]], ids[298:]], device, needs.causal
    )
    generator = torch.Generator().manual_seed(0)
    shapes = (4, needs.width), (2, needs.width), (2, needs.value_width), (4, needs.value_width)
    query, key, value, upstream = (
        torch.randn(len(tree), *shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes
    )
    sinks = torch.linspace(0, 4, 4, device=device).requires_grad_() if needs.sinks else None
    options = AttentionOptions(needs.width**-0.5, 3 if needs.window else None, 1.5 if needs.softcap else None, sinks)
    inputs = [query, key, value, *([] if sinks is None else [sinks])]
    actual = kernel(query, key, value, tree, options)
    expected = reference_attention(query.float(), key.float(), value.float(), tree, options)
    results = [(out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype))) for out in (actual, expected)]
    require_close(results[0], results[1], dtype)
    if needs.dropout:
        # The output is linear in the values, so these two sums agree only if backward drops what forward did.
        dropped = kernel(query, key, value, tree, replace(options, dropout=0.5))
        (gradient,) = torch.autograd.grad(dropped, value, dropped.detach())
        require_close([(gradient.float() * value).sum()], [dropped.float().square().sum()], dtype)
        if not (dropped - actual).float().norm() > 0.1 * actual.float().norm():
            raise ValueError("it ignores dropout")
