"""Learning-rate schedules. A schedule is replayed on resuming, so checkpoints hold nothing of it."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from framework.core.config.checker import Share
from framework.core.config.schema import SCHEDULERS_THAT_NEED_CODE, Warmup
from framework.core.errors import ConfigError
from framework.core.registry import Registry

LR_SCHEDULERS = Registry("LR_SCHEDULERS")
for _name in lr_scheduler.__all__:
    if _name not in SCHEDULERS_THAT_NEED_CODE:
        LR_SCHEDULERS.register_module(module_name=_name, module_cls=getattr(lr_scheduler, _name))


class _Decay(LambdaLR):
    """Falls from the optimizer's rate after the warm-up to `min_lr_ratio` times that at the end of the run."""

    def __init__(self, optimizer: Optimizer, start: int, end: int, min_lr_ratio: Share = 0.0) -> None:
        def factor(step: int) -> float:
            progress = min(1.0, max(0, step - start) / max(1, end - start))
            return min_lr_ratio + (1 - min_lr_ratio) * self.shape(progress)

        super().__init__(optimizer, factor)

    def shape(self, progress: float) -> float:
        raise NotImplementedError


@LR_SCHEDULERS.register_module(module_name="linear")
class LinearDecay(_Decay):
    def shape(self, progress: float) -> float:
        return 1 - progress


@LR_SCHEDULERS.register_module(module_name="cosine")
class CosineDecay(_Decay):
    def shape(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


@LR_SCHEDULERS.register_module(module_name="constant")
class Constant(LambdaLR):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, lambda step: 1.0)


class Schedule:
    """A torch scheduler that is stepped once every `period` optimizer steps, times a warm-up factor."""

    def __init__(
        self, optimizer: Optimizer, scheduler: LRScheduler, total_steps: int, period: int, warmup: Warmup | None
    ) -> None:
        self.optimizer, self.scheduler = optimizer, scheduler
        self.total_steps, self.period, self.warmup = total_steps, period, warmup
        self._ticks = 0
        self._unwarmed: list[float] | None = None

    def move_to(self, step: int) -> None:
        """Set the learning rates of `step`, counted from 0. It may skip ahead, but not back."""
        groups = self.optimizer.param_groups
        # Most of torch's schedulers compute the next rate from the present one.
        for group, rate in zip(groups, self._unwarmed or [], strict=False):
            group["lr"] = rate
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*`?optimizer\.step\(\)")
            while self._ticks < step // self.period:
                self.scheduler.step()
                self._ticks += 1
        factor = self.warmup.factor(step, self.total_steps) if self.warmup else 1.0
        self._unwarmed = [group["lr"] for group in groups] if factor != 1.0 else None
        for group in groups:
            group["lr"] = group["lr"] * factor


def build_schedule(
    cfg: Mapping[str, Any],
    optimizer: Optimizer,
    total_steps: int,
    steps_per_epoch: int,
    scheduler: LRScheduler | None = None,
) -> Schedule:
    """The schedule of a checked `train.lr_scheduler` section. A ready `scheduler` replaces the one it names."""
    options = cfg["options"]
    warmup = Warmup(**options["warmup"]) if options["warmup"] else None
    period = steps_per_epoch if options["by_epoch"] else 1
    if scheduler is None:
        component = LR_SCHEDULERS.require(cfg["type"])
        arguments = {key: value for key, value in cfg.items() if key not in ("type", "options")}
        if isinstance(component, type) and issubclass(component, _Decay):
            start = warmup.steps(total_steps) if warmup else 0
            arguments.update(start=start // period, end=math.ceil(total_steps / period))
        try:
            scheduler = component(optimizer, **arguments)
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"train.lr_scheduler: {cfg['type']} refuses its arguments: {error}") from None
    needed = math.ceil(total_steps / period)
    if getattr(scheduler, "total_steps", needed) < needed:
        raise ConfigError(f"train.lr_scheduler.total_steps: the run is longer than the schedule. Set it to {needed}.")
    return Schedule(optimizer, scheduler, total_steps, period, warmup)
