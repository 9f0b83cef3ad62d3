"""Checks all that a run can check without weights, and prints what it would take."""

import os

from framework.core import ConfigError, say
from framework.core.files import cache_dir
from framework.core.runtime import distributed
from framework.engine.parameter_roles import parameter_roles
from framework.memory.cluster import is_planning
from framework.parallel.section import parallel_section
from framework.trainers.disk import DiskNeed, disk_need, format_size, nearest_existing
from framework.trainers.trainer import EpochBasedTrainer

_MEASURED_STEPS = 200


def dry_run(trainer: EpochBasedTrainer, overwrite: bool = False) -> None:
    """Print the steps, tokens, memory and disk of `trainer.train()`, and write nothing in its work folder.

    A plan for another cluster is not held against this machine's disks.
    """
    is_local = not is_planning()
    cfg = trainer.cfg
    folder = trainer.folder
    trainer.report()
    folder.require_no_foreign_files()
    nearest = nearest_existing(folder.path)
    if is_local and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ConfigError(f"train.work_dir: cannot write to '{folder.path}'. Use another folder.")
    removed = folder.files_of_run(cfg) if overwrite else []
    checkpoint = trainer.find_checkpoint(overwrite)
    if cfg.train.optimizer.options.groups:
        parameter_roles(trainer.engine.setup.outline, cfg.train.optimizer)
    trainer.engine.budget.require_room()
    disk = disk_need(trainer, checkpoint.state["step"] if checkpoint else 0)
    if is_local:
        disk.require()

    lines = {
        "steps": _steps(trainer) + (f"; {checkpoint.state['step']:,} of them are done" if checkpoint else ""),
        "tokens": _tokens(trainer),
        "parameters": _parameters(trainer),
        **({"layout": _layout(trainer)} if distributed.world_size() > 1 else {}),
        "memory": _memory(trainer),
        "disk": _disk(disk, is_local),
    }
    if disk.loading_scratch:
        where = cache_dir() / "scratch" if is_local else "$ESPALIER_CACHE/scratch"
        lines["scratch"] = (
            f"up to {format_size(disk.loading_scratch)} in {where} of each machine, while the model loads"
        )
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


def _layout(trainer: EpochBasedTrainer) -> str:
    footprint = trainer.engine.budget.footprint
    processes = distributed.world_size()
    layout = footprint.layout
    replicas = processes // layout.processes
    parts = [f"{replicas:,} data-parallel replica{'s' * (replicas != 1)}"]
    if layout.processes > 1:
        parts.append("each of tensor {} x pipeline {} x context {} ranks".format(*layout.sizes))
    if footprint.zero_stage:
        groups = replicas // footprint.replicas
        parts.append(f"sharded in {groups:,} group{'s' * (groups != 1)} of {footprint.replicas:,}")
    text = f"{parallel_section(trainer.cfg)['type']} on {processes:,} processes: {', '.join(parts)}"
    if (experts := footprint.size.experts) is None or footprint.expert_ranks == 1:
        return text
    sharers = footprint.replicas // footprint.expert_ranks
    sharded = f", sharded over the {sharers:,} ranks that have the same ones" if sharers > 1 else ""
    own = experts.count // footprint.expert_ranks
    return f"{text}; each rank runs {own} of a layer's {experts.count} experts{sharded}"


def _memory(trainer: EpochBasedTrainer) -> str:
    budget = trainer.engine.budget
    footprint = budget.footprint
    plan = budget.plan
    activations = footprint.activations(max(plan.max_tokens, budget.largest), plan.recompute, plan.savings)
    gathered = f"{format_size(footprint.gathered)} for what FSDP gathers, " if footprint.gathered else ""
    return (
        f"about {format_size(footprint.fixed + activations)} for each process, of {format_size(budget.free)} free on "
        f"{trainer.runtime.device.type}: {format_size(footprint.fixed - footprint.gathered)} for weights, gradients "
        f"and the optimizer, {gathered}and the rest for micro-batches of up to {plan.max_tokens:,} tokens"
        + (" with activation checkpointing" if plan.recompute else "")
    )


def _disk(need: DiskNeed, is_local: bool) -> str:
    parts = [f"{need.checkpoints:,} x {format_size(need.checkpoint)} for checkpoints"]
    parts += [f"up to {format_size(need.rollouts)} for rollouts"] if need.rollouts else []
    parts += [f"up to {format_size(need.export_scratch)} for an export's scratch files"] if need.export_scratch else []
    free = f", of {format_size(need.free)} free" if is_local else ""
    return f"about {format_size(need.total)}{free}: {', '.join(parts)}, and {format_size(need.exports)} for exports"
