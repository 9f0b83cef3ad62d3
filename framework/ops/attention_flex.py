"""Tree attention with torch's flex attention, which is compiled for a layer's heads, soft cap and sinks.

It reads the flat row in place, and skips the blocks that no query sees. One graph serves every tree and window, with or
without gradients, so no micro-batch compiles it again.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from framework.core import first_line
from framework.core.private import torch_names
from framework.core.runtime.device import is_out_of_memory
from framework.ops.attention_flex_mask import BLOCK, FlexMask, flex_mask
from framework.ops.attention_flex_tiles import Tiles, fitting_tiles
from framework.ops.attention_reference import AttentionOptions
from framework.ops.tree import TokenTree

# Triton multiplies no narrower matrices.
MIN_WIDTH = 16
# Each scale, soft cap, dtype and shape of heads takes a graph, and the limit is 8 by default. A soft cap cannot be
# traced as a variable.
_TRACING = {"recompile_limit": 128, "specialize_float": True}
# Backward is compiled and loaded along with forward, where a failure still leaves the choice of another kernel.
_BACKWARD_AT_ONCE = {"force_non_lazy_backward_lowering": True}
# The tiles that Triton found too large after all, each with the device, the dtype and the sizes of the heads.
_too_large: set[tuple[Tiles, torch.device, torch.dtype, int, int]] = set()


class CompileFailure(RuntimeError):
    """A kernel could not be compiled for a call. Nothing has run, so another kernel can take the same call."""


def flex_attention(query: Tensor, key: Tensor, value: Tensor, tree: TokenTree, options: AttentionOptions) -> Tensor:
    """Attend with any option but dropout. It takes and returns what `tree_attention` does.

    Raises:
        CompileFailure: If the kernels of the forward or the backward pass cannot be built for this GPU.
    """
    mask = tree.derived(flex_mask, options.window)
    given = [tensor for tensor in (query, key, value, options.sinks) if tensor is not None]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(query.device.type, enabled=False):
        inputs = [_as_input(_padded(tensor, len(mask.positions))) for tensor in (query, key, value)]
        sinks = None if options.sinks is None else _as_input(options.sinks.float())
        output = _attend_with_tiles_that_fit(inputs, sinks, mask, options)
    if not needs_gradient:
        output = output.detach()
    if output.shape == (*query.shape[:2], value.shape[2]):
        return output
    return output[: len(query), :, : value.shape[2]]


def _padded(tensor: Tensor, tokens: int) -> Tensor:
    missing_width = max(0, MIN_WIDTH - tensor.shape[2])
    missing_tokens = tokens - len(tensor)
    if missing_width or missing_tokens:
        tensor = F.pad(tensor, (0, missing_width, 0, 0, 0, missing_tokens))
    return tensor.contiguous()


class _Plain(torch.autograd.Function):
    """Returns the same memory as a tensor that is neither a view nor a parameter, either of which takes a graph."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, gradient: Tensor) -> Tensor:
        return gradient


def _as_input(tensor: Tensor) -> Tensor:
    """Return `tensor` as the graph was compiled for it, which is with a gradient."""
    if tensor.is_inference():
        tensor = tensor.clone()
    if not tensor.requires_grad:
        tensor = tensor.detach().requires_grad_()
    return _Plain.apply(tensor)


def _attend_with_tiles_that_fit(
    inputs: list[Tensor], sinks: Tensor | None, mask: FlexMask, options: AttentionOptions
) -> Tensor:
    """Run the graph with the largest tiles that fit. What Triton needs for them differs between its versions."""
    query, key, value = inputs
    mark_dynamic = torch_names.maybe_mark_dynamic
    for tensor in inputs:
        mark_dynamic(tensor, 0)
    for tensor in torch_names.tree_leaves(mask):
        mark_dynamic(tensor, [0] if tensor.dim() == 1 else list(range(2, tensor.dim())))
    heads = query.device, query.dtype, query.shape[2], value.shape[2]
    for tiles in fitting_tiles(query.dtype, max(query.shape[2], value.shape[2])):
        if (tiles, *heads) in _too_large:
            continue
        try:
            with torch_names.dynamo_config.patch(_TRACING), torch_names.functorch_config.patch(_BACKWARD_AT_ONCE):
                return _compiled()(
                    query, key, value, sinks, mask, options.scale, options.softcap, tiles.kernel_options()
                )
        except (torch_names.TorchDynamoException, torch_names.FailOnRecompileLimitHit) as error:
            if "out of resource" in str(error):
                _too_large.add((tiles, *heads))
            elif isinstance(error, RuntimeError) and is_out_of_memory(error):
                raise
            else:
                raise CompileFailure(first_line(getattr(error, "inner_exception", error))) from error
    raise CompileFailure("none of its tiles fit the GPU's shared memory")


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    # Without `fullgraph`, whatever cannot be compiled would run unfused and keep all scores.
    return torch.compile(_attend, dynamic=False, fullgraph=True)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    mask: FlexMask,
    scale: float,
    softcap: float | None,
    tiles: dict[str, int],
) -> Tensor:
    def capped(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
        assert softcap is not None
        return softcap * torch.tanh(score / softcap)

    # torch's type for the kernel options lacks the names with the prefixes `fwd_` and `bwd_`.
    output, extra = flex.flex_attention(  # type: ignore[call-overload]
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        score_mod=None if softcap is None else capped,
        block_mask=block_mask(mask, len(query)),
        scale=scale,
        enable_gqa=True,
        kernel_options={"FORCE_USE_FLEX_ATTENTION": True, **tiles},
        return_aux=flex.AuxRequest(lse=sinks is not None),
    )
    if sinks is not None:  # A sink takes its share of the softmax, and adds nothing to the output.
        output = output * torch.sigmoid(extra.lse - sinks[:, None])[..., None].to(output.dtype)
    return output[0].transpose(0, 1)


def block_mask(mask: FlexMask, tokens: int) -> flex.BlockMask:
    """Return `mask` in torch's class. That holds the length as a number, so it is made inside the graph."""
    first_viewer = mask.first_viewer
    viewers_end = mask.viewers_end
    positions = mask.positions
    window = mask.window

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_on_path = (query >= first_viewer[key]) & (query < viewers_end[key])
        return is_on_path & ((positions[query] - positions[key]).abs() < window[key])

    return flex.BlockMask(
        seq_lengths=(tokens, tokens),
        kv_num_blocks=mask.partly_seen.counts,
        kv_indices=mask.partly_seen.columns,
        full_kv_num_blocks=mask.wholly_seen.counts,
        full_kv_indices=mask.wholly_seen.columns,
        q_num_blocks=mask.partly_seeing.counts,
        q_indices=mask.partly_seeing.columns,
        full_q_num_blocks=mask.wholly_seeing.counts,
        full_q_indices=mask.wholly_seeing.columns,
        BLOCK_SIZE=(BLOCK, BLOCK),
        mask_mod=sees,
    )
