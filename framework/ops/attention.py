"""Attention over a token tree, with the fastest kernel that is exact for a layer's options on the device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from framework.core.runtime.device import compute_dtype
from framework.ops.attention_cuda import flash3_attention, flex_attention, has_flash3, predates_flash, varlen_attention
from framework.ops.attention_npu import fusion_attention
from framework.ops.attention_plain import blockwise_attention
from framework.ops.attention_reference import AttentionOptions, reference_attention
from framework.ops.kernel_choice import KernelChoice, first_that_passes, require_close
from framework.ops.tree import TokenTree

Kernel = Callable[[Tensor, Tensor, Tensor, TokenTree, AttentionOptions], Tensor]


@dataclass(frozen=True)
class AttentionFeatures:
    """What decides which kernels can serve a layer: the sizes of its key and value heads, and the options it uses."""

    width: int
    value_width: int
    causal: bool = True
    window: bool = False
    softcap: bool = False
    sinks: bool = False
    dropout: bool = False

    @classmethod
    def of(cls, query: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> "AttentionFeatures":
        """Return the features of one call of `tree_attention`."""
        return cls(
            width=query.shape[-1],
            value_width=value.shape[-1],
            causal=tree.causal,
            window=options.window is not None,
            softcap=options.softcap is not None,
            sinks=options.sinks is not None,
            dropout=options.dropout > 0,
        )


def tree_attention(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
    """Let each token of a tree attend to the tokens of its own sequence. Backward keeps each key and value once.

    Args:
        query: The flat row's queries, of shape (tokens, heads, head size).
        key: Its keys, of shape (tokens, key heads, head size). A key head serves consecutive query heads.
        value: Its values, of shape (tokens, key heads, value size).
        tree: The tree that the flat row holds.
        options: The layer's scale, window, soft cap, sinks and dropout.

    Returns:
        A tensor of shape (tokens, heads, value size), in autocast's dtype if that is on.
    """
    dtype = compute_dtype(query)
    kernel = choose_attention(query.device, dtype, AttentionFeatures.of(query, value, tree, options)).implementation
    return kernel(query.to(dtype), key.to(dtype), value.to(dtype), tree, options)


def candidates(kind: str, dtype: torch.dtype, needs: AttentionFeatures) -> list[KernelChoice]:
    """Return the kernels of this type of device that have these features, the fastest first."""
    is_plain = not needs.softcap and not needs.sinks and needs.width == needs.value_width
    takes_flash = is_plain and dtype != torch.float32 and needs.width <= 256 and needs.width % 8 == 0
    choices = []
    if kind == "cuda" and takes_flash and not needs.dropout and has_flash3():
        choices.append(KernelChoice("flash3", "FlashAttention 3 is installed", flash3_attention))
    if kind == "cuda" and takes_flash and not predates_flash():
        choices.append(KernelChoice("flash", "one variable-length call takes many segments", varlen_attention))
    if kind == "cuda" and not needs.dropout:
        choices.append(KernelChoice("flex", "flash does not take these layers here", flex_attention))
    if kind == "npu" and is_plain:
        choices.append(KernelChoice("npu_fusion", "one variable-length call takes many segments", fusion_attention))
    return choices


@functools.cache
def choose_attention(device: torch.device, dtype: torch.dtype, needs: AttentionFeatures) -> KernelChoice:
    """Return the fastest kernel that matches the reference on this device."""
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
