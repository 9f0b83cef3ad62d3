"""Checks all that a run can check without weights, and prints what it would take."""

import math
import os
import shutil
from pathlib import Path

from framework.core import ConfigError, say, warn
from framework.core.runtime import distributed
from framework.core.runtime.device import DTYPES
from framework.engine.parameter_roles import parameter_roles
from framework.memory.plan import GIB
from framework.trainers.trainer import EpochBasedTrainer

_MEASURED_STEPS = 200


def dry_run(trainer: EpochBasedTrainer, overwrite: bool = False) -> None:
    """Print the steps, tokens, memory and disk of `trainer.train()`, and write nothing in its work folder."""
    cfg = trainer.cfg
    folder = trainer.folder
    trainer.report()
    folder.require_no_foreign_files()
    nearest = next(path for path in (folder.path.absolute(), *folder.path.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ConfigError(f"train.work_dir: cannot write to '{folder.path}'. Use another folder.")
    removed = folder.files_of_run(cfg) if overwrite else []
    checkpoint = None if overwrite else trainer.checkpointer.find_resumable(0, trainer.max_iters)
    if cfg.train.optimizer.options.groups:
        parameter_roles(trainer.engine.setup.outline, cfg.train.optimizer)
    trainer.engine.budget.require_room()

    lines = {
        "steps": _steps(trainer) + (f"; {checkpoint.state['step']:,} of them are done" if checkpoint else ""),
        "tokens": _tokens(trainer),
        "parameters": _parameters(trainer),
        "memory": _memory(trainer),
        "disk": _disk(trainer, nearest),
    }
    if removed:
        lines["overwrite"] = f"{len(removed):,} files and folders of the run in {folder.path} would be removed"
    if distributed.is_main():
        print("\n".join(f"{name + ':':<12}{text}" for name, text in lines.items()))
    say("dry run: nothing was trained")


def _steps(trainer: EpochBasedTrainer) -> str:
    epochs = round(trainer.max_iters / trainer.iters_per_epoch, 2)
    length = f"{epochs:g} epoch{'s' * (epochs != 1)}"
    return f"{trainer.max_iters:,} of up to {trainer.global_batches.batch_size:,} rows each, for {length}"


def _parameters(trainer: EpochBasedTrainer) -> str:
    size = trainer.engine.budget.footprint.size
    return f"{size.trained_parameters:,} trained of {size.parameters:,}"


def _tokens(trainer: EpochBasedTrainer) -> str:
    steps = min(trainer.max_iters, _MEASURED_STEPS)
    tokens = sum(row.tokens for rows in trainer.global_batches.batches(0, steps) for row in rows)
    total = f"{'about ' * (steps < trainer.max_iters)}{tokens * trainer.max_iters // steps:,}"
    sampled = ", besides those that are sampled" if trainer.objective.samples_rows else ""
    return f"{total}, or {tokens // steps:,} a step{sampled}"


def _memory(trainer: EpochBasedTrainer) -> str:
    budget = trainer.engine.budget
    footprint = budget.footprint
    plan = budget.plan
    activations = footprint.activations(max(plan.max_tokens, budget.largest), plan.recompute, plan.savings)
    return (
        f"about {_size(footprint.fixed + activations)} for each process, of {_size(budget.free)} free on "
        f"{trainer.runtime.device.type}: {_size(footprint.fixed)} for weights, gradients and the optimizer, and the "
        f"rest for micro-batches of up to {plan.max_tokens:,} tokens"
        + (" with activation checkpointing" if plan.recompute else "")
    )


def _disk(trainer: EpochBasedTrainer, nearest: Path) -> str:
    train = trainer.cfg.train
    footprint = trainer.engine.budget.footprint
    size = footprint.size
    period = train.checkpoint.period
    checkpoint = int(
        4 * size.trained_parameters * (1 + (2 if train.optimizer.type == "AdamW8bit" else footprint.states))
    )
    saves = math.ceil(trainer.max_iters / (period.interval * (trainer.iters_per_epoch if period.by_epoch else 1)))
    at_once = min(saves, (period.max_checkpoint_num or saves) + 1)  # An old one goes only when the new one is whole.
    has_adapter = trainer.cfg.model.get("lora") is not None
    entries = (
        size.parameters if train.export.merge_lora else size.trained_parameters
    ) + size.trained_parameters * has_adapter
    # No weight is read here, so for `auto` the model's config stands in for them.
    dtype = DTYPES.get(train.export.dtype) or trainer.source.config.dtype or DTYPES["fp32"]
    exports = (train.export.enabled + (train.checkpoint.best is not None)) * entries * dtype.itemsize
    needed = at_once * checkpoint + exports
    free = shutil.disk_usage(nearest).free
    if needed > free:
        warn("train.work_dir: its disk is too small. Keep fewer checkpoints, export in bf16, or use another folder.")
    return (
        f"about {_size(needed)}, of {_size(free)} free: {at_once:,} x {_size(checkpoint)} for checkpoints, "
        f"and {_size(exports)} for exports"
    )


def _size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"
