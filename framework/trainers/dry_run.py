"""Checks all that a run can check without weights, and prints what it would take."""

import os

from framework.core import ConfigError, say
from framework.core.runtime import distributed
from framework.engine.parameter_roles import parameter_roles
from framework.trainers.disk import DiskNeed, disk_need, format_size, nearest_existing
from framework.trainers.trainer import EpochBasedTrainer

_MEASURED_STEPS = 200


def dry_run(trainer: EpochBasedTrainer, overwrite: bool = False) -> None:
    """Print the steps, tokens, memory and disk of `trainer.train()`, and write nothing in its work folder."""
    cfg = trainer.cfg
    folder = trainer.folder
    trainer.report()
    folder.require_no_foreign_files()
    nearest = nearest_existing(folder.path)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ConfigError(f"train.work_dir: cannot write to '{folder.path}'. Use another folder.")
    removed = folder.files_of_run(cfg) if overwrite else []
    checkpoint = trainer.find_checkpoint(overwrite)
    if cfg.train.optimizer.options.groups:
        parameter_roles(trainer.engine.setup.outline, cfg.train.optimizer)
    trainer.engine.budget.require_room()
    disk = disk_need(trainer, checkpoint.state["step"] if checkpoint else 0)
    disk.require()

    lines = {
        "steps": _steps(trainer) + (f"; {checkpoint.state['step']:,} of them are done" if checkpoint else ""),
        "tokens": _tokens(trainer),
        "parameters": _parameters(trainer),
        "memory": _memory(trainer),
        "disk": _disk(disk),
    }
    if removed:
        lines["overwrite"] = f"{len(removed):,} files of the run in {folder.path} would be removed"
    if distributed.is_main():
        print("\n".join(f"{name + ':':<12}{text}" for name, text in lines.items()))
    say("dry run: nothing was trained")


def _steps(trainer: EpochBasedTrainer) -> str:
    epochs = round((trainer.max_iters + trainer.global_batches.shift) / trainer.iters_per_epoch, 2)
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
        f"about {format_size(footprint.fixed + activations)} for each process, of {format_size(budget.free)} free on "
        f"{trainer.runtime.device.type}: {format_size(footprint.fixed)} for weights, gradients and the optimizer, "
        f"and the rest for micro-batches of up to {plan.max_tokens:,} tokens"
        + (" with activation checkpointing" if plan.recompute else "")
    )


def _disk(need: DiskNeed) -> str:
    parts = [f"{need.checkpoints:,} x {format_size(need.checkpoint)} for checkpoints"]
    parts += [f"up to {format_size(need.rollouts)} for rollouts"] if need.rollouts else []
    return (
        f"about {format_size(need.total)}, of {format_size(need.free)} free: {', '.join(parts)}, "
        f"and {format_size(need.exports)} for exports"
    )
