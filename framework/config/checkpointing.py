"""The section `train.checkpoint`, and the periods that it shares with evaluation."""

from dataclasses import dataclass, field
from typing import Literal

from framework.config.checker import Count, Name, Positive

Rule = Literal["auto", "max", "min"]
DEFAULT_MINUTES = 15.0
NEVER = 10**9
"""The `interval` of a period that is meant never to come, so that only the last step is saved or evaluated."""


@dataclass(frozen=True)
class Period:
    """How often something happens during a run."""

    by_epoch: bool = True
    """Whether `interval` counts epochs, instead of optimizer steps."""
    interval: Count = 1
    """The number of epochs or steps from one time to the next."""
    optional: bool = False
    """Whether the run may be too short to reach the `interval`. Otherwise that is refused."""


@dataclass(frozen=True)
class CheckpointPeriod(Period):
    """How often a checkpoint is saved, and how many are kept."""

    max_checkpoint_num: Count | None = 2
    """How many checkpoints are kept. `null` keeps all that the config asks for."""


@dataclass(frozen=True)
class Best:
    """How the best model of a run is chosen."""

    metric_key: Name
    """The evaluation metric that decides."""
    rule: Rule = "auto"
    """Whether the highest or the lowest value is best. `auto` is the direction that the metric declares."""


@dataclass(frozen=True)
class Checkpointing:
    """What is saved during a run."""

    enabled: bool = True
    """Whether checkpoints are saved. `train.checkpoint: false` is short for turning this off."""
    period: CheckpointPeriod = field(default_factory=CheckpointPeriod)
    """How often a checkpoint is saved. The last step is always saved."""
    minutes: Positive | None = DEFAULT_MINUTES
    """The most time between checkpoints, whatever the `period`. `null` sets no such limit."""
    best: Best | None = None
    """Keeps the model with the best evaluation in `output_best/`."""
