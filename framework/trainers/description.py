"""A run's first lines."""

from dataclasses import replace
from typing import Any

from framework.core.console import say
from framework.core.runtime import distributed
from framework.ops.attention import choose_attention
from framework.trainers.base import BaseTrainer


def describe(trainer: BaseTrainer) -> dict[str, Any]:
    """Say how the run will go and why, and return that for the log."""
    runtime, packed, plan = trainer.runtime, trainer.scorer, trainer.budget.plan
    needs = [replace(one, dropout=one.dropout and trainer.objective.dropout) for one in packed.needs]
    kernels = {(c := choose_attention(runtime.device, runtime.dtype, one)).name: c.reason for one in needs}
    kernels = kernels or {"the model's own": "it takes no token tree"}
    head, local = packed.head_choice, trainer.strategy.local_parameters()
    extras = {"activation checkpointing": plan.recompute, "compiled layers": trainer.compiled}
    extras[f"frozen weights in {runtime.precision}"] = trainer.frozen_in_half_precision
    lines = [
        "training {trained_parameters:,} of {parameters:,} parameters".format(**trainer.sizes)
        + "".join(f", with {name}" for name, is_on in extras.items() if is_on),
        f"  device: {runtime.device}, {runtime.device_name} ({runtime.device_reason})",
        f"  precision: {runtime.precision} ({runtime.precision_reason})",
        f"  attention: {', '.join(f'{name} ({reason})' for name, reason in kernels.items())}",
        f"  head: {head.name} ({head.reason})",
        f"  {packed.packing} batches of up to {plan.max_tokens:,} tokens ({plan.reason})",
    ]
    if distributed.world_size() > 1:
        lines.append(f"  {trainer.strategy.description}; rank 0 holds {local:,} parameters")
    say("\n".join(lines))
    return {
        "local_parameters": local,
        **trainer.sizes,
        "strategy": trainer.strategy.description,
        "world_size": distributed.world_size(),
        "device": str(runtime.device),
        "precision": runtime.precision,
        "packing": packed.packing,
        "attention": "+".join(kernels),
        "head": head.name,
        "max_tokens": plan.max_tokens,
        "activation_checkpointing": plan.recompute,
        "compile": trainer.compiled,
    }
