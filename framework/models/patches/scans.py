"""Adapts the scan functions of transformers and of flash-linear-attention to `ops.recurrence.Scan`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ScanResult = tuple[Tensor, Tensor | None]
Options = Mapping[str, Any]
"""The arguments of a call that do not have an entry for each token."""


@dataclass(frozen=True)
class ScanKind:
    """One family of recurrences.

    Attributes:
        token_arguments: The arguments of transformers' function that have the shape (batch, length, ...).
        returns_state: Whether that function always returns a pair of the output and the final state.
        reference: Takes transformers' function in plain torch and the options, and then the arguments of a `Scan`.
        variable_length: Takes the options, and then the arguments of a `Scan`, and calls flash-linear-attention.
        has_scalar_gate: Whether a head has one gate, and not one for each channel. See `fla_versions.py`.
    """

    token_arguments: tuple[str, ...]
    returns_state: bool
    reference: Callable[..., ScanResult]
    variable_length: Callable[..., ScanResult]
    has_scalar_gate: bool = True


def _delta_rule(
    function: Callable[..., ScanResult],
    options: Options,
    tensors: Sequence[Tensor],
    state: Tensor | None,
    keeps_state: bool,
    boundaries: object,
) -> ScanResult:
    return function(*tensors, **{**options, "initial_state": state, "output_final_state": keeps_state})


def _fla_delta_rule(
    kernel_name: str,
    options: Options,
    tensors: Sequence[Tensor],
    state: Tensor | None,
    keeps_state: bool,
    boundaries: Tensor,
) -> ScanResult:
    import fla.ops

    query, key, value, decay, beta = tensors
    return getattr(fla.ops, kernel_name)(
        query.to(value.dtype),
        key.to(value.dtype),
        value,
        g=decay,
        beta=beta,
        initial_state=state,
        output_final_state=keeps_state,
        use_qk_l2norm_in_kernel=options.get("use_qk_l2norm_in_kernel", False),
        cu_seqlens=boundaries,
    )


def _mamba2(
    function: Callable[..., ScanResult],
    options: Options,
    tensors: Sequence[Tensor],
    state: Tensor | None,
    keeps_state: bool,
    boundaries: object,
) -> ScanResult:
    named = dict(zip(MAMBA2.token_arguments, tensors, strict=True))
    return function(**{**options, **named, "initial_states": state, "return_final_states": True})


def _fla_mamba2(
    options: Options, tensors: Sequence[Tensor], state: Tensor | None, keeps_state: bool, boundaries: Tensor
) -> ScanResult:
    """Mamba-2 is linear attention with a scalar gate, in which C is the query, B the key, and x * dt the value."""
    import fla.ops

    inputs, step, key, query = tensors
    step = step.float()
    if options.get("dt_bias") is not None:
        step = step + options["dt_bias"]
    if options.get("dt_softplus"):
        step = F.softplus(step)
    step = step.clamp(*options.get("dt_limit", (0.0, torch.inf)))
    heads_per_group = inputs.shape[2] // key.shape[2]
    output, final_state = fla.ops.chunk_simple_gla(
        query.repeat_interleave(heads_per_group, dim=2),
        key.repeat_interleave(heads_per_group, dim=2),
        (inputs * step[..., None]).to(key.dtype),
        g=options["A"] * step,
        scale=1.0,
        initial_state=state,
        output_final_state=keeps_state,
        cu_seqlens=boundaries,
    )
    if options.get("D") is not None:
        output = output + options["D"][:, None] * inputs
    return output, final_state


_DELTA_RULE_ARGUMENTS = "query", "key", "value", "g", "beta"
MAMBA2 = ScanKind(("hidden_states", "dt", "B", "C"), False, _mamba2, _fla_mamba2)
SCAN_KINDS = {
    "torch_chunk_gated_delta_rule": ScanKind(
        _DELTA_RULE_ARGUMENTS, True, _delta_rule, partial(_fla_delta_rule, "chunk_gated_delta_rule")
    ),
    "chunk_kimi_delta_attention": ScanKind(
        _DELTA_RULE_ARGUMENTS, True, _delta_rule, partial(_fla_delta_rule, "chunk_kda"), has_scalar_gate=False
    ),
    "mamba2_chunk_scan": MAMBA2,
}
"""By the name that the function has in each modeling file of transformers."""
