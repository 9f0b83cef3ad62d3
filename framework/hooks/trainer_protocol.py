"""What a hook sees of the trainer."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from framework.config import RunConfig
from framework.core.log import RunLog
from framework.data import RunData
from framework.hooks.display import Display
from framework.metrics import Metric
from framework.models import ModelSource


class RunFolder(Protocol):
    """The work folder, and the folders of its two exports."""

    path: Path
    output: Path
    output_best: Path


class Scoring(Protocol):
    """The parts of the objective that give an evaluation its results."""

    @property
    def criterion(self) -> object: ...

    def users_components(self) -> list[object]: ...

    def build_metric(self, section: Mapping[str, Any]) -> Metric: ...


class Trainer(Protocol):
    """The members of `EpochBasedTrainer` that the built-in hooks use. That class describes them."""

    cfg: RunConfig
    source: ModelSource
    data: RunData
    display: Display
    log: RunLog
    cleanup: ExitStack
    step: int
    iter: int
    inner_iter: int
    epoch: int
    max_iters: int
    max_epochs: int
    iters_per_epoch: int
    train_outputs: dict[str, float]
    metric_values: dict[str, float] | None
    baseline_values: dict[str, float] | None
    evaluated_step: int | None

    @property
    def folder(self) -> RunFolder: ...

    @property
    def objective(self) -> Scoring: ...

    @property
    def hooks(self) -> Sequence[Any]: ...

    @property
    def is_main(self) -> bool: ...

    def evaluate(self) -> dict[str, float]: ...

    def evaluate_baseline(self) -> dict[str, float]: ...

    def save_checkpoint(self) -> Path: ...

    def export(self, folder: Path) -> None: ...

    def stop(self) -> None: ...
