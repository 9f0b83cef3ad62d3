"""Attention over a token tree, with the fastest kernel that is exact for a layer's options on the device."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from framework.core import warn
from framework.core.runtime.device import compute_dtype
from framework.ops.attention_cuda import has_flash3, predates_flash, varlen_attention
from framework.ops.attention_efficient import efficient_attention
from framework.ops.attention_flex import MIN_WIDTH, CompileFailure, flex_attention
from framework.ops.attention_flex_tiles import fitting_tiles, has_fast_tiles
from framework.ops.attention_npu import fusion_attention
from framework.ops.attention_plain import blockwise_attention
from framework.ops.attention_reference import AttentionOptions, reference_attention
from framework.ops.kernel_choice import KernelChoice, first_that_passes, require_close, with_gradients
from framework.ops.tree import TokenTree

Kernel = Callable[[Tensor, Tensor, Tensor, TokenTree, AttentionOptions], Tensor]


@dataclass(frozen=True)
class AttentionFeatures:
    """What decides which kernels can serve a layer: the sizes and numbers of its heads, and the options it uses."""

    width: int
    value_width: int
    causal: bool = True
    window: bool = False
    softcap: bool = False
    sinks: bool = False
    dropout: bool = False
    heads: int = 4
    key_heads: int = 2
    selection: bool = False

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
            heads=query.shape[-2],
            key_heads=value.shape[-2],
            selection=options.selected is not None,
        )


# These are the kernels that could not be compiled for some call, by the arguments of `choose_attention`.
_failed: dict[tuple[torch.device, torch.dtype, AttentionFeatures], tuple[str, ...]] = {}


def tree_attention(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
    """Let each token of a tree attend to the tokens of its own sequence. Backward keeps each key and value once.

    Args:
        query: The flat row's queries, of shape (tokens, heads, head size).
        key: Its keys, of shape (tokens, key heads, head size). A key head serves consecutive query heads.
        value: Its values, of shape (tokens, key heads, value size).
        tree: The tree that the flat row holds.
        options: The layer's scale, window, soft cap, sinks, dropout and selected keys.

    Returns:
        A tensor of shape (tokens, heads, value size), in autocast's dtype if that is on.
    """
    dtype = compute_dtype(query)
    needs = AttentionFeatures.of(query, value, tree, options)
    kind = query.device, dtype, needs
    inputs = query.to(dtype), key.to(dtype), value.to(dtype)
    # A layer that backward recomputes must get the kernel that it had, even if that has failed for another since.
    choices = tree.derived(_choices)
    layer = kind, options.scale, options.softcap
    while True:
        if layer not in choices:
            # An empty `without` is left out, since the cache would take it for another call and check again.
            choices[layer] = choose_attention(*kind, _failed[kind]) if kind in _failed else choose_attention(*kind)
        try:
            return choices[layer].implementation(*inputs, tree, options)
        except CompileFailure as failure:
            name = choices.pop(layer).name
            _failed[kind] = (*_failed.get(kind, ()), name)
            warn(f"{name} attention could not be compiled ({failure}), so these layers go on with another kernel.")


def _choices(tree: TokenTree) -> dict[Hashable, KernelChoice]:
    """Return the table, still empty, in which a tree keeps the kernel of each kind of layer."""
    return {}


def candidates(device_type: str, dtype: torch.dtype, needs: AttentionFeatures) -> list[KernelChoice]:
    """Return the kernels of this type of device that have these features, the fastest first."""
    if needs.selection:
        return []
    if device_type == "cuda":
        return [*_flash_candidates(dtype, needs), *_other_cuda_candidates(dtype, needs)]
    if device_type == "npu" and _is_plain(needs):
        return [KernelChoice("npu_fusion", "one variable-length call takes many segments", fusion_attention)]
    return []


def _is_plain(needs: AttentionFeatures) -> bool:
    return not needs.softcap and not needs.sinks and needs.width == needs.value_width


def _flash_candidates(dtype: torch.dtype, needs: AttentionFeatures) -> list[KernelChoice]:
    if not _is_plain(needs) or dtype == torch.float32 or needs.width > 256 or needs.width % 8 or predates_flash():
        return []
    flash = KernelChoice("flash", "one variable-length call takes many segments", varlen_attention)
    if has_flash3() and not needs.dropout:
        flash3 = functools.partial(varlen_attention, uses_flash3=True)
        return [KernelChoice("flash3", "FlashAttention 3 is installed", flash3), flash]
    return [flash]


def _other_cuda_candidates(dtype: torch.dtype, needs: AttentionFeatures) -> list[KernelChoice]:
    if needs.dropout:
        return []
    reason = "flash does not take these layers here"
    choices = []
    # The memory-efficient kernel reads 16 bytes at a time.
    is_aligned = all(size * dtype.itemsize % 16 == 0 for size in (needs.width, needs.value_width))
    if is_aligned and not needs.softcap and not needs.sinks and (needs.causal or not needs.window):
        choices.append(KernelChoice("efficient", reason, efficient_attention))
    flex = KernelChoice("flex", reason, flex_attention)
    width = max(needs.width, needs.value_width, MIN_WIDTH)
    if has_fast_tiles(dtype, width):
        choices.insert(0, flex)
    elif fitting_tiles(dtype, width):
        choices.append(flex)
    return choices


@functools.cache
def choose_attention(
    device: torch.device, dtype: torch.dtype, needs: AttentionFeatures, without: tuple[str, ...] = ()
) -> KernelChoice:
    """Return the fastest kernel that matches the reference on this device, of those not named in `without`."""
    reason = "a CPU has no variable-length kernel" if device.type == "cpu" else "no fused kernel takes these layers"
    reason = "each query has keys of its own" if needs.selection else reason
    check = functools.partial(check_kernel, device=device, dtype=dtype, needs=needs)
    fast = [choice for choice in candidates(device.type, dtype, needs) if choice.name not in without]
    return first_that_passes(fast, KernelChoice("blockwise", reason, blockwise_attention), check, device)


def check_kernel(kernel: Kernel, device: torch.device, dtype: torch.dtype, needs: AttentionFeatures) -> None:
    """Raise unless `kernel` gives the reference's outputs and gradients on a tree that spans several of its tiles."""
    ids = np.arange(300, dtype=np.int32)
    tree = TokenTree(
        [ids[:140], np.r_[ids[:30], ids[200:290]], np.r_[ids[:3], ids[150:152]], ids[298:]], device, needs.causal
    )
    generator = torch.Generator().manual_seed(0)
    shapes = [
        (needs.heads, needs.width),
        (needs.key_heads, needs.width),
        (needs.key_heads, needs.value_width),
        (needs.heads, needs.value_width),
    ]
    query, key, value, upstream = (
        torch.randn(len(tree), *shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes
    )
    sinks = torch.linspace(0, 4, needs.heads, device=device).requires_grad_() if needs.sinks else None
    options = AttentionOptions(
        needs.width**-0.5,
        window=3 if needs.window else None,
        softcap=1.5 if needs.softcap else None,
        sinks=sinks,
    )
    inputs = [tensor for tensor in (query, key, value, sinks) if tensor is not None]
    actual = kernel(query, key, value, tree, options)
    expected = reference_attention(query.float(), key.float(), value.float(), tree, options)
    require_close(with_gradients(actual, inputs, upstream), with_gradients(expected, inputs, upstream), dtype)
    if needs.dropout:
        # The output is linear in the values, so these two sums agree only if backward drops what forward did.
        dropped = kernel(query, key, value, tree, replace(options, dropout=0.5))
        (gradient,) = torch.autograd.grad(dropped, value, dropped.detach())
        require_close([(gradient.float() * value).sum()], [dropped.float().square().sum()], dtype)
        if not (dropped - actual).float().norm() > 0.1 * actual.float().norm():
            raise ValueError("it ignores dropout")
