"""Runs fused experts in the precision of the run, through transformers' experts interface.

torch's grouped matrix product ignores autocast, so transformers' own implementation computes in the weights' dtype.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from framework.core import first_line, warn
from framework.core.private.transformers_names import (
    expert_gate,
    experts_implementation,
    post_expert_norm,
    set_experts_implementation,
)
from framework.core.runtime.device import compute_dtype
from framework.models.layers import GROUPED_EXPERTS, uses_experts_interface
from framework.models.patches.copied_weights import cast_weight
from framework.ops import require_close
from framework.ops.grouped import grouped_low_rank_product, grouped_product
from framework.ops.rounding import round_sum

# These are transformers' defaults. Any other implementation is the choice of whoever built the model.
_REPLACED = "auto", "grouped_mm"

LowRank = tuple[Tensor, Tensor, float]
"""An adapter on stacked matrices: (experts, inputs, rank), (experts, rank, outputs), and their product's factor."""


def enable_grouped_experts(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Make the model's fused experts compute in `dtype` under autocast, and apply their adapters in low rank.

    A model in fp32 without such adapters is left as it is. So is one whose experts do something that this
    implementation does not know of, which a comparison with their own code shows.
    """
    has_adapters = any(hasattr(module, "parameter_name") for module in model.modules())
    if dtype == torch.float32 and not has_adapters:
        return
    found = filter(uses_experts_interface, model.modules())
    replaceable = [module for module in found if experts_implementation(module.config) in _REPLACED]
    if replaceable:
        _switch(replaceable)
    if has_adapters:
        from framework.models.patches.expert_lora import make_adapters_traceable

        make_adapters_traceable(model)


def _switch(modules: list[torch.nn.Module]) -> None:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    try:
        for module in {type(module): module for module in modules}.values():
            _check(module)
    except Exception as error:  # A model's code can fail in any number of ways.
        warn(f"this model's experts compute in the dtype of their weights, since a check failed: {first_line(error)}")
        return
    ALL_EXPERTS_FUNCTIONS.register(GROUPED_EXPERTS, grouped_experts)
    for module in modules:
        set_experts_implementation(module.config, GROUPED_EXPERTS)


@torch.no_grad()
def _check(module: Any) -> None:
    """Compare with the module's own loop over its experts, on two of them, so that mapped weights are hardly read."""
    weight = module.down_proj
    if weight.is_meta:
        return
    generator = torch.Generator().manual_seed(0)
    states = torch.randn(3, weight.shape[2 if module.is_transposed else 1], generator=generator).to(weight)
    chosen = torch.tensor([[0, 1], [1, 0], [0, 1]], device=weight.device) * (len(weight) - 1)
    shares = torch.rand(3, 2, generator=generator).to(weight)
    before = experts_implementation(module.config)
    set_experts_implementation(module.config, "eager")
    try:
        expected = module.forward(states, chosen, shares)
    finally:
        set_experts_implementation(module.config, before)
    require_close([grouped_experts(module, states, chosen, shares)], [expected], weight.dtype)


def grouped_experts(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Mapping[str, LowRank] | None = None,
) -> Tensor:
    """Return the weighted sum of each token's experts, in the shape and dtype of `hidden_states`.

    Args:
        module: The experts, with the attributes that transformers' interface gives them.
        hidden_states: (tokens, width)
        top_k_index: (tokens, routes) The experts of each token.
        top_k_weights: (tokens, routes) The weight of each in the sum.
        adapters: The adapters on the module's matrices, by the matrix's name.
    """
    dtype = compute_dtype(hidden_states)
    routes = top_k_index.shape[-1]
    # In transformers' interface, an index past the last expert stands for no expert.
    top_k_weights = top_k_weights * (top_k_index < module.num_experts)
    experts, order = top_k_index.flatten().clamp(max=module.num_experts - 1).sort(stable=True)
    ends = _group_ends(experts, torch.arange(module.num_experts, device=experts.device))
    has_few_rows = not torch.compiler.is_compiling() and len(experts) < module.num_experts

    def project(rows: Tensor, name: str) -> Tensor:
        rows = rows.to(dtype)
        own_ends = ends
        matrices = getattr(module, name) if has_few_rows else cast_weight(module, name, dtype)
        if matrices.dtype != dtype:
            # A decoded token should not cast every expert. Each row brings its own, and a repeat gets an empty group.
            matrices = matrices.index_select(0, experts).to(dtype)
            own_ends = _group_ends(experts, experts)
        output = grouped_product(rows, matrices if module.is_transposed else matrices.transpose(1, 2), own_ends)
        if adapters and name in adapters:
            low_rank = grouped_low_rank_product(rows, *adapters[name], ends)
            keeps_term = dtype != torch.float32 and getattr(module, "keeps_adapter_outputs", False)
            output = round_sum(output.float() + low_rank, dtype) if keeps_term else output + low_rank
        if module.has_bias:
            output = output + getattr(module, f"{name}_bias").index_select(0, experts).to(dtype)
        return output

    # Rows are repeated and then permuted, so that a token's gradients are summed in a fixed order and in fp32.
    rows = hidden_states.to(dtype)[:, None].expand(-1, routes, -1).flatten(0, 1).index_select(0, order)
    if module.has_gate:
        rows = expert_gate(module)(project(rows, "gate_up_proj"))
    else:
        rows = module.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if getattr(module, "has_post_expert_norm", False):  # Older releases of transformers have no such models.
        rows = post_expert_norm(module)(rows, experts)
    by_token = rows.index_select(0, order.argsort()).unflatten(0, (-1, routes))
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _group_ends(sorted_experts: Tensor, groups: Tensor) -> Tensor:
    return torch.searchsorted(sorted_experts, groups, right=True, out_int32=True)
