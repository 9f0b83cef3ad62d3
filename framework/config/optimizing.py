"""The sections of the config that describe an optimizer's step and its learning rate. `schema` has the others."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from framework.config.checker import Count, Name, Natural, NonNegative, Positive, Share
from framework.config.fields import Component, written_as
from framework.config.frozen import frozen_section


def steps_in(share: float, steps: int) -> int:
    """Return a share or a multiple of `steps`, rounded up as transformers does. A tenth of 30 is 3, not 4."""
    return math.ceil(round(share * steps, 9))


@dataclass(frozen=True)
class GradClip:
    """Clipping of the gradient by its global norm."""

    max_norm: Positive | None = 1.0
    """A gradient with a larger norm is scaled down to this one. `null` turns clipping off."""
    norm_type: Positive = 2.0
    """The order of the norm."""


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters with a learning rate or a weight decay of their own."""

    pattern: Name
    """A regular expression that is searched for in each parameter's name."""
    lr: NonNegative | None = None
    """Their learning rate, which follows the schedule too. The default is the optimizer's."""
    weight_decay: NonNegative | None = None
    """Their weight decay. The default is the optimizer's."""


@dataclass(frozen=True)
class OptimizerOptions:
    """The settings of an optimizer step that are not arguments of the optimizer's class."""

    cumulative_iters: Count = 1
    """Multiplies `train.dataloader.batch_size_per_gpu`, as gradient accumulation does."""
    grad_clip: GradClip | None = field(default_factory=GradClip)
    """How the gradient is clipped. `null` turns clipping off."""
    groups: Annotated[tuple[ParameterGroup, ...], written_as(list[dict[str, Any]])] = ()
    """Parameter groups, each as `{pattern, lr, weight_decay}`. A parameter belongs to the first that matches."""


@dataclass(frozen=True)
class AnyOptimizer:
    """The keys that `train.optimizer` takes whatever its type."""

    options: OptimizerOptions = field(default_factory=OptimizerOptions)
    """Gradient clipping and accumulation."""


class OptimizerSection(Component):
    """The checked `train.optimizer`. Every key but `type` and `options` is an argument of the optimizer's class."""

    subsections: ClassVar = {"options": OptimizerOptions}

    @property
    def options(self) -> OptimizerOptions:
        return frozen_section(OptimizerOptions, self.get("options", {}))


@dataclass(frozen=True)
class Warmup:
    """A factor on the learning rate that reaches 1 after the first steps of a run."""

    type: Literal["LinearWarmup", "ConstantWarmup", "ExponentialWarmup"] = "LinearWarmup"
    """How the factor moves from `warmup_ratio` to 1."""
    warmup_iters: Natural | Annotated[float, pydantic.Field(gt=0, lt=1)] | Literal["auto"] = "auto"
    """The number of warm-up steps, or below 1 their share of the run. `auto` is a tenth, and at most 100 steps."""
    warmup_ratio: Share = 0.1
    """The factor on the learning rate at the first step."""

    def steps(self, total_steps: int) -> int:
        """Return the number of warm-up steps in a run of `total_steps` optimizer steps."""
        if self.warmup_iters == "auto":
            return min(100, total_steps // 10)
        return steps_in(self.warmup_iters, total_steps) if self.warmup_iters < 1 else int(self.warmup_iters)

    def factor(self, step: int, total_steps: int) -> float:
        """Return the factor on the learning rate at `step`, counted from 0, in a run of `total_steps` steps."""
        if step >= self.steps(total_steps):
            return 1.0
        remaining = 1 - step / self.steps(total_steps)
        if self.type == "LinearWarmup":
            return 1 - remaining * (1 - self.warmup_ratio)
        if self.type == "ExponentialWarmup":
            return self.warmup_ratio**remaining
        return self.warmup_ratio


@dataclass(frozen=True)
class SchedulerOptions:
    """The settings of a learning-rate schedule that are not arguments of the scheduler's class."""

    by_epoch: bool = False
    """Whether the scheduler steps once an epoch, instead of after every optimizer step."""
    warmup: Warmup | None = field(default_factory=Warmup)
    """The warm-up. `null` turns it off."""


@dataclass(frozen=True)
class AnyScheduler:
    """The keys that `train.lr_scheduler` takes whatever its type."""

    options: SchedulerOptions = field(default_factory=SchedulerOptions)
    """The warm-up, and how often the scheduler steps."""


class SchedulerSection(Component):
    """The checked `train.lr_scheduler`. Every key but `type` and `options` is an argument of the scheduler's class."""

    subsections: ClassVar = {"options": SchedulerOptions}

    @property
    def options(self) -> SchedulerOptions:
        return frozen_section(SchedulerOptions, self.get("options", {}))
