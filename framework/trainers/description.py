"""What the log says about how a run computes, and how fast."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from framework.core import install_advice, say, warn
from framework.core.runtime import distributed
from framework.data import Example, GlobalBatches
from framework.engine import Engine
from framework.models.lora import experts_without_adapter, has_adapter
from framework.models.patches.recurrent import has_scans, takes_fla
from framework.ops.attention import choose_attention

_UNFOLDING_LINES = {
    None: [],
    "indexer": ["  sparse attention: only its indexer computes shared tokens again"],
    "attention": ["  sparse or chunked attention: unfolded (it computes shared tokens again, and the MLPs do not)"],
}


def describe_epoch(global_batches: GlobalBatches, row_count: int) -> None:
    """Print the length of an epoch, if it is not the training set's `row_count`."""
    if global_batches.rows_per_epoch != row_count:
        say(f"with its files' weights, an epoch has {global_batches.rows_per_epoch:,} rows")


def describe_run(engine: Engine) -> dict[str, Any]:
    """Print the choices that were made for this run with their reasons, and return them as the log's `start` line."""
    runtime = engine.runtime
    loaded = engine.loaded
    plan = engine.budget.plan
    kernels = _attention_kernels(engine)
    head = loaded.packed.head.describe(runtime)
    local_parameters = loaded.strategy.local_parameters()
    long = engine.budget.long_batches
    options = {
        "activation checkpointing": plan.recompute,
        f"checkpoints in host memory{_above(long.offload_above)}": plan.savings.offload,
        f"MLPs in tiles{_above(long.tile_above)}": plan.savings.tiles,
        "compiled layers": loaded.is_compiled,
        f"frozen matrices in {engine.setup.source.frozen_format}": engine.setup.source.frozen_format is not None,
        f"frozen weights in {runtime.precision}": engine.setup.frozen_in_half_precision,
    }
    lines = [
        f"training {loaded.trained_parameters:,} of {loaded.parameters:,} parameters"
        + "".join(f", with {name}" for name, is_on in options.items() if is_on),
        f"  device: {runtime.device}, {runtime.device_name} ({runtime.device_reason})",
        f"  precision: {runtime.precision} ({runtime.precision_reason})",
        f"  attention: {', '.join(f'{name} ({reason})' for name, reason in kernels.items())}",
        *_recurrence_lines(engine),
        *_UNFOLDING_LINES[loaded.packed.plan.unfolds],
        *_expert_lines(engine),
        f"  head: {head.name} ({head.reason})",
        f"  {loaded.packed.packing} batches of up to {plan.max_tokens:,} tokens ({plan.reason})",
    ]
    if distributed.world_size() > 1:
        lines.append(f"  {loaded.strategy.description}; rank 0 holds {local_parameters:,} parameters")
    say("\n".join(lines))
    return {
        "local_parameters": local_parameters,
        "parameters": loaded.parameters,
        "trained_parameters": loaded.trained_parameters,
        "strategy": loaded.strategy.description,
        "world_size": distributed.world_size(),
        "device": str(runtime.device),
        "precision": runtime.precision,
        "packing": loaded.packed.packing,
        "attention": "+".join(kernels),
        "recurrence": loaded.packed.recurrence,
        "unfolds": loaded.packed.plan.unfolds,
        "head": head.name,
        "max_tokens": plan.max_tokens,
        "activation_checkpointing": plan.recompute,
        "activation_offload": plan.savings.offload,
        "mlp_tiles": plan.savings.tiles,
        "compile": loaded.is_compiled,
    }


def _above(tokens: float) -> str:
    return f" above {tokens:,} tokens" if tokens else ""


def step_speed(engine: Engine, rows: Sequence[Example], started: float) -> dict[str, float]:
    """Wait for the device, and return the speed and memory of the step that began at `started` (`perf_counter`)."""
    runtime = engine.runtime
    units = engine.workload.units(engine.latest_rows if engine.workload.samples_rows else rows)
    runtime.synchronize()
    seconds = time.perf_counter() - started
    metrics = {
        "step_seconds": seconds,
        "tokens_per_second": sum(unit.tokens for unit in units) / seconds,
        "peak_memory_mib": runtime.peak_memory() / 2**20,
    }
    if runtime.peak_flops and not engine.workload.samples_rows:
        operations = engine.budget.footprint.size.operations(units, engine.loaded.packed.causal)
        metrics["mfu"] = operations / (seconds * runtime.peak_flops * distributed.world_size())
    return metrics


def _recurrence_lines(engine: Engine) -> list[str]:
    """Return the line on recurrent layers, if the tree passes through any, and warn if their kernels are missing."""
    packed = engine.loaded.packed
    if packed.recurrence is None:
        return []
    if engine.runtime.device.type == "cuda" and has_scans(packed.model) and not takes_fla(engine.runtime.device):
        warn(
            "flash-linear-attention is not installed, so the recurrent layers run in plain torch, which is much "
            f"slower. {install_advice('fla')}"
        )
    if packed.recurrence == "unfolded":
        return ["  recurrent layers: unfolded (they compute shared tokens again, and the other layers do not)"]
    return ["  recurrent layers: shared (each branch continues from its parent's state)"]


def _expert_lines(engine: Engine) -> list[str]:
    """Return a line if LoRA leaves out the experts, which hold most of such a model's weights."""
    names = experts_without_adapter(engine.loaded.packed.model) if has_adapter(engine.loaded.packed.model) else []
    if not names:
        return []
    return [f"  experts: frozen (to adapt them, add {json.dumps(names)} to model.lora.target_parameters)"]


def _attention_kernels(engine: Engine) -> dict[str, str]:
    """Return the name of each attention kernel that training will use, with the reason for it."""
    kernels = {}
    for features in engine.loaded.packed.needs:
        in_training = replace(features, dropout=features.dropout and engine.workload.uses_dropout)
        choice = choose_attention(engine.runtime.device, engine.runtime.dtype, in_training)
        kernels[choice.name] = choice.reason
    if kernels:
        return kernels
    if engine.loaded.packed.packing != "tree":
        return {"the model's own": "it takes no token tree"}
    if engine.loaded.packed.plan.unfolds:
        return {"the model's own": "it is given each sequence whole"}
    if engine.loaded.packed.recurrence is not None:
        return {"the model's own": "no layer has attention"}
    return {"unknown": "the objective's pack did not call choose_packing on the model that it returned"}
