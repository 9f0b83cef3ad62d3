"""Checks that a run is long enough for its periods."""

from collections.abc import Mapping
from typing import Any

from framework.config import Config, RunConfig
from framework.config.checkpointing import NEVER
from framework.config.optimizing import steps_in
from framework.core import ConfigError
from framework.run.batches import RunBatches


def check_periods(cfg: RunConfig, has_validation: bool, batches: RunBatches, begun_with: Mapping[str, Any]) -> None:
    """Refuse a period that the run never reaches, unless the config that it has `begun_with` has that period too.

    A trial that `max_iters` cuts short may keep the periods that suit its epochs, or its first epoch.
    """
    steps = batches.last_step
    epochs = (steps + batches.shift) / max(1, batches.steps_per_epoch)
    uncut_epochs = max(epochs, cfg.train.max_epochs or 1)
    uncut_steps = max(steps, steps_in(uncut_epochs, batches.steps_per_epoch) - batches.shift)
    periods = {}
    saving = cfg.train.checkpoint.period
    if cfg.train.checkpoint.enabled and not saving.optional:
        periods["train.checkpoint.period"] = saving.by_epoch, saving.interval
    if has_validation and not cfg.evaluation.period.optional:
        periods["evaluation.period"] = cfg.evaluation.period.by_epoch, cfg.evaluation.period.interval
    for index, hook in enumerate(cfg.train.hooks):
        if hook["type"] == "EarlyStopHook" and hook.get("interval"):
            periods[f"train.hooks[{index}]"] = hook.get("by_epoch") is not False, hook["interval"]
    problems = []
    for key, (by_epoch, interval) in periods.items():
        longest = max(1, int(epochs)) if by_epoch else steps
        is_as_begun = all(
            Config(begun_with).safe_get(f"{key}.{name}") == cfg.safe_get(f"{key}.{name}")
            for name in ("by_epoch", "interval")
        )
        is_reached = interval <= (max(1, uncut_epochs) if by_epoch else uncut_steps)
        if not (is_reached or is_as_begun or interval == NEVER):
            length = f"{steps:,} steps" + (f", or {epochs:.3g} epochs" if by_epoch else "")
            in_steps = f"If it counts steps, set {key}.by_epoch=false. " if by_epoch and interval <= steps else ""
            problems.append(
                f"{key}.interval: the run never reaches {interval:,} {'epochs' if by_epoch else 'steps'}, since it "
                f"ends after {length}. {in_steps}{'Otherwise set' if in_steps else 'Set'} it to at most {longest}."
            )
    if problems:
        raise ConfigError(problems)
