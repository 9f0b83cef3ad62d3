"""Estimates the disk that a run takes, and refuses one that cannot fit."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from framework.config import RunConfig, VllmEngine
from framework.core import ConfigError
from framework.core.owned import Record
from framework.core.runtime import distributed
from framework.core.runtime.device import DTYPES
from framework.engine import Engine
from framework.memory.plan import GIB
from framework.models.quantization.checkpoints import saved_settings
from framework.objectives import Objective
from framework.rl.hooks import MAX_ROLLOUT_BYTES, MAX_ROLLOUT_FILES, RolloutLogHook
from framework.run.work_folder import WorkFolder

# A token of a rollout is written as its id and as text.
_BYTES_PER_ROLLOUT_TOKEN = 12
# What a step is assumed to take, to tell whether a run is long enough for checkpoints by the clock.
_SECONDS_PER_STEP = 10


class PlannedRun(Protocol):
    """The members of `EpochBasedTrainer` that the estimate needs."""

    cfg: RunConfig
    engine: Engine
    objective: Objective
    folder: WorkFolder
    max_iters: int
    iters_per_epoch: int


@dataclass(frozen=True)
class DiskNeed:
    """The most bytes that a run has in its work folder at once.

    Attributes:
        checkpoint: The size of one checkpoint.
        checkpoints: How many there are at once. An old one goes only when the new one is whole.
        exports: All exports, with those that are being replaced and the weights for a server.
        rollouts: The files of an online run's completions.
        reused: What the run's checkpoints and exports take already, and will give up.
        free: What the disk has left.
        export_scratch: The scratch files in which rank 0 puts together a model with divided experts, to export it.
        loading_scratch: Those from which such a model loads. They are in each machine's cache, and not in `total`.
    """

    checkpoint: int
    checkpoints: int
    exports: int
    rollouts: int
    reused: int
    free: int
    export_scratch: int = 0
    loading_scratch: int = 0

    @property
    def total(self) -> int:
        return self.checkpoints * self.checkpoint + self.exports + self.rollouts + self.export_scratch

    def require(self) -> None:
        """Raise a ConfigError if the disk is too small."""
        if self.total - self.reused > self.free:
            raise ConfigError(
                f"train.work_dir: the run needs about {format_size(self.total - self.reused)} more, and its disk has "
                f"{format_size(self.free)} free. Free some space, use a folder on another disk, or write less: lower "
                f"train.checkpoint.period.max_checkpoint_num ({format_size(self.checkpoint)} each), or set "
                "train.export=false or train.checkpoint=false."
            )


def require_disk(run: PlannedRun, first_step: int) -> None:
    """Refuse to train on from `first_step` if the work folder's disk is too small. All ranks call it together."""
    if first_step < run.max_iters:
        need = disk_need(run, first_step)
        distributed.run_on_main(need.require)


def disk_need(run: PlannedRun, first_step: int) -> DiskNeed:
    """Estimate the disk for the steps after `first_step`. No weight is read."""
    train = run.cfg.train
    footprint = run.engine.budget.footprint
    states = 2 if train.optimizer.type == "AdamW8bit" else footprint.states
    checkpoint = int(4 * footprint.size.trained_parameters * (1 + states))
    period = train.checkpoint.period
    steps = period.interval * (run.iters_per_epoch if period.by_epoch else 1)
    saved = len(run.folder.checkpoints.paths()) if first_step else 0
    saves = saved + math.ceil(run.max_iters / steps) - first_step // steps
    if train.checkpoint.minutes is not None:
        remaining = run.max_iters - first_step
        by_clock = min(remaining, math.ceil(remaining * _SECONDS_PER_STEP / (60 * train.checkpoint.minutes)))
        saves = max(saves, saved + min(by_clock, (period.max_checkpoint_num or 0) + 1))
    at_once = max(saved + 1, min(saves, (period.max_checkpoint_num or saves) + 1))
    best = Record.read(run.folder.output_best)
    return DiskNeed(
        checkpoint,
        at_once if train.checkpoint.enabled else 0,
        _export_bytes(run),
        _rollout_bytes(run, run.max_iters - first_step),
        saved * checkpoint + (sum(map(best.size_of, best.files)) if first_step else 0),
        shutil.disk_usage(nearest_existing(run.folder.path)).free,
        _export_scratch_bytes(run),
        _loading_scratch_bytes(run),
    )


def nearest_existing(path: Path) -> Path:
    """Return `path`, or the nearest folder above it that exists."""
    return next(one for one in (path.absolute(), *path.absolute().parents) if one.exists())


def format_size(size: float) -> str:
    """Return a number of bytes in GiB, or in MiB if it is less than one."""
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"


def _is_online(run: PlannedRun) -> bool:
    return any(isinstance(hook, RolloutLogHook) for hook in run.objective.hooks())


def _files_dtype(run: PlannedRun) -> torch.dtype:
    """Return the dtype of the model's files, or that to which they are dequantized. Its config stands in for them."""
    dtype = run.engine.setup.source.config.dtype or DTYPES["fp32"]
    # `save_pretrained` leaves a model's dtype as its name.
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def _export_dtype(run: PlannedRun) -> torch.dtype:
    return DTYPES.get(run.cfg.train.export.dtype) or _files_dtype(run)


def _loading_scratch_bytes(run: PlannedRun) -> int:
    """Loading fuses the experts, and converts every matrix of a model whose files are quantized."""
    setup = run.engine.setup
    size = run.engine.budget.footprint.size
    if not setup.spills or size.experts is None:
        return 0
    return (size.linear if saved_settings(setup.source.config) else size.experts.total) * _files_dtype(run).itemsize


def _export_scratch_bytes(run: PlannedRun) -> int:
    """An export gathers the weights in fp32 or loads them again, rounds them, and splits the fused experts."""
    train = run.cfg.train
    setup = run.engine.setup
    size = run.engine.budget.footprint.size
    if not setup.spills or size.experts is None or not (train.export.enabled or train.checkpoint.best is not None):
        return 0
    if not train.export.merge_lora:
        return 4 * size.trained_parameters
    held = 4 * size.trained_parameters + _loading_scratch_bytes(run) if setup.merges_into_files else 4 * size.parameters
    return held + (size.parameters + size.experts.total) * _export_dtype(run).itemsize


def _export_bytes(run: PlannedRun) -> int:
    train = run.cfg.train
    size = run.engine.budget.footprint.size
    adapter = size.trained_parameters if run.cfg.model.get("lora") is not None else 0
    entries = (size.parameters if train.export.merge_lora else size.trained_parameters) + adapter
    # A best model is written beside the one that it replaces, and the one that the last checkpoint knows. The weights
    # for a server are written beside the last step's.
    copies = 3 if train.checkpoint.best is not None else int(train.export.enabled)
    is_served = _is_online(run) and train.rollout is not None and isinstance(train.rollout.engine, VllmEngine)
    return (copies * entries + 2 * size.parameters * is_served) * _export_dtype(run).itemsize


def _rollout_bytes(run: PlannedRun, steps: int) -> int:
    train = run.cfg.train
    if not _is_online(run) or train.rollout is None:
        return 0
    prompt = float(run.objective.data.train.examples.column("length").mean())
    completions = train.dataloader.global_batch_size * train.rollout.num_generations
    step = completions * (prompt + train.rollout.max_new_tokens) * _BYTES_PER_ROLLOUT_TOKEN
    return int(min(MAX_ROLLOUT_BYTES, step * min(steps, MAX_ROLLOUT_FILES)))
