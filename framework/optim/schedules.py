"""Learning-rate schedules. A schedule is replayed when a run resumes, so checkpoints do not store its state."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Literal

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from framework.config import Count, Fraction, Share
from framework.config.optimizing import SchedulerSection, Warmup, steps_in
from framework.config.schema import SCHEDULERS_THAT_NEED_CODE
from framework.core import ConfigError, Registry

LR_SCHEDULERS = Registry("LR_SCHEDULERS")
for _name in lr_scheduler.__all__:
    if _name not in SCHEDULERS_THAT_NEED_CODE:
        LR_SCHEDULERS.register_module(module_name=_name, module_cls=getattr(lr_scheduler, _name))


class _Decay(LambdaLR):
    """Decays from the optimizer's learning rate at `start` to `min_lr_ratio` times that rate at `end`.

    `build_schedule` sets `start` to the end of the warm-up and `end` to the end of the run, in scheduler steps.
    """

    def __init__(self, optimizer: Optimizer, start: int, end: int, min_lr_ratio: Share = 0.0) -> None:
        def factor(step: int) -> float:
            progress = min(1.0, max(0, step - start) / max(1, end - start))
            return min_lr_ratio + (1 - min_lr_ratio) * self.shape(progress)

        super().__init__(optimizer, factor)

    def shape(self, progress: float) -> float:
        """Return a factor that falls from 1 to 0 as `progress` goes from 0 to 1."""
        raise NotImplementedError


@LR_SCHEDULERS.register_module(module_name="linear")
class LinearDecay(_Decay):
    """Decays the learning rate linearly after the warm-up, to `min_lr_ratio` times its peak."""

    def shape(self, progress: float) -> float:
        return 1 - progress


@LR_SCHEDULERS.register_module(module_name="cosine")
class CosineDecay(_Decay):
    """Decays the learning rate along half a cosine after the warm-up, to `min_lr_ratio` times its peak."""

    def shape(self, progress: float) -> float:
        return _half_cosine(progress)


@LR_SCHEDULERS.register_module(module_name="wsd")
class WarmupStableDecay(_Decay):
    """Keeps the learning rate at its peak after the warm-up, and decays it over the run's last steps.

    Args:
        decay_iters: The number of those steps or, below 1, their share of the run.
        decay_type: The shape of the decay.
        min_lr_ratio: The share of the peak that is left at the end.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        start: int,
        end: int,
        decay_iters: Count | Fraction = 0.1,
        decay_type: Literal["cosine", "linear", "1-sqrt"] = "cosine",
        min_lr_ratio: Share = 0.0,
    ) -> None:
        if decay_iters == 1:
            raise ValueError("decay_iters of 1 is one step, and no decay. To decay throughout, take cosine or linear.")
        if end > 1 and decay_iters >= 1 and decay_iters > end - start:  # The config's check builds a run of one step.
            raise ValueError(
                f"decay_iters is {decay_iters}, and only {end - start} steps follow the warm-up. Lower it."
            )
        self.decay_type = decay_type
        decay_steps = int(decay_iters) if decay_iters >= 1 else steps_in(decay_iters, end)
        super().__init__(optimizer, max(start, end - decay_steps), end, min_lr_ratio)

    def shape(self, progress: float) -> float:
        if self.decay_type == "cosine":
            return _half_cosine(progress)
        return 1 - (progress if self.decay_type == "linear" else math.sqrt(progress))


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


@LR_SCHEDULERS.register_module(module_name="constant")
class Constant(LambdaLR):
    """Keeps the learning rate constant after the warm-up."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer, lambda step: 1.0)


@dataclass(eq=False)
class Schedule:
    """Sets an optimizer's learning rates to those of a torch scheduler, times a warm-up factor.

    Attributes:
        optimizer: The optimizer whose rates are set.
        scheduler: A torch scheduler of that optimizer.
        total_steps: The number of optimizer steps in the run.
        period: The number of optimizer steps per scheduler step: 1, or the length of an epoch.
        warmup: The warm-up, if there is one.
    """

    optimizer: Optimizer
    scheduler: LRScheduler
    total_steps: int
    period: int
    warmup: Warmup | None
    _scheduler_steps: int = field(default=0, init=False)
    _scheduler_rates: list[float] = field(default_factory=list, init=False)

    def move_to(self, step: int) -> None:
        """Set the learning rates for optimizer step `step`, counted from 0. Calls may skip ahead, but not go back."""
        groups = self.optimizer.param_groups
        # Most of torch's schedulers compute the next rate from the present one, so the warm-up factor is undone first.
        for group, rate in zip(groups, self._scheduler_rates, strict=False):
            group["lr"] = rate
        with warnings.catch_warnings():
            # torch warns when a scheduler steps before its optimizer has, which is what replaying does.
            warnings.filterwarnings("ignore", message=r".*`?optimizer\.step\(\)")
            while self._scheduler_steps < step // self.period:
                self.scheduler.step()
                self._scheduler_steps += 1
        factor = self.warmup.factor(step, self.total_steps) if self.warmup else 1.0
        self._scheduler_rates = [group["lr"] for group in groups] if factor != 1.0 else []
        for group in groups:
            group["lr"] = group["lr"] * factor


def build_schedule(
    section: SchedulerSection,
    optimizer: Optimizer,
    total_steps: int,
    steps_per_epoch: int,
    scheduler: LRScheduler | None = None,
) -> Schedule:
    """Build the schedule of a checked `train.lr_scheduler` section.

    Args:
        section: The section. Every key but `type` and `options` is passed to the scheduler's constructor.
        optimizer: The optimizer whose learning rates the schedule sets.
        total_steps: The number of optimizer steps in the run.
        steps_per_epoch: The number of optimizer steps in an epoch, for a scheduler that steps `by_epoch`.
        scheduler: A scheduler to use instead of the one that the section names. `options` still applies to it.

    Raises:
        ConfigError: If the scheduler refuses its arguments, or ends before the run does.
    """
    warmup = section.options.warmup
    period = steps_per_epoch if section.options.by_epoch else 1
    scheduler_steps = math.ceil(total_steps / period)
    if scheduler is None:
        scheduler_class = LR_SCHEDULERS.require(section.type)
        arguments = {key: value for key, value in section.items() if key not in ("type", "options")}
        if isinstance(scheduler_class, type) and issubclass(scheduler_class, _Decay):
            warmup_steps = warmup.steps(total_steps) if warmup else 0
            arguments.update(start=warmup_steps // period, end=scheduler_steps)
        try:
            scheduler = scheduler_class(optimizer, **arguments)
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"train.lr_scheduler: {section.type} refuses its arguments: {error}") from None
    # A scheduler with a fixed length, such as OneCycleLR, would raise in the middle of the run.
    if getattr(scheduler, "total_steps", scheduler_steps) < scheduler_steps:
        raise ConfigError(
            f"train.lr_scheduler.total_steps: the run is longer than the schedule. Set it to {scheduler_steps}."
        )
    return Schedule(optimizer, scheduler, total_steps, period, warmup)
