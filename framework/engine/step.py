"""A step's global batch, and how its loss is divided among micro-batches."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from framework.data import Batch, Example
from framework.losses import LossOutput, Totals
from framework.losses.base import checked_share
from framework.models import Head, ModelOutput


class SideWork(Protocol):
    """Work that goes on during a step's passes, and needs the weights from before its update. It is entered first."""

    def __enter__(self) -> object: ...

    def __exit__(self, *error: object) -> None: ...

    def advance(self) -> None:
        """Do what needs no waiting. Each micro-batch calls it, so it must neither raise nor involve other ranks."""

    def finish(self) -> None:
        """Do all that is left. All ranks call it before each update, and if it raises, the step is not taken."""


@dataclass(frozen=True)
class Step:
    """A global batch, with all that its loss must know before the passes. An objective may add fields in a subclass.

    Attributes:
        rows: The rows to train on. Every rank has all of them.
        totals: The counts by which each micro-batch divides its sums.
        couples_rows: Whether one row's loss depends on the others. The loss is then given all rows at once.
        is_linear: Whether the loss is one constant times the sum of the model's outputs. The head can then compute
            its gradient in the forward pass, and no logit is computed twice.
        updates: How many optimizer updates are made on the rows. The step's metrics are their means.
        metrics: What is known of the step before its passes. Each value is added to the passes' result of its name.
        side_work: What goes on while the step trains, such as the sampling of the next one.
    """

    rows: Sequence[Example]
    totals: Totals
    couples_rows: bool = False
    is_linear: bool = False
    updates: int = field(default=1, kw_only=True)
    metrics: Mapping[str, float] = field(default_factory=dict, kw_only=True)
    side_work: SideWork | None = field(default=None, kw_only=True)


StepLoss = Callable[[ModelOutput, Batch, Step], LossOutput]
"""Takes the model's output for some of a step's rows, and returns their share of the step's loss."""


def weighted_share(loss: StepLoss, head: Head, output: ModelOutput, batch: Batch, step: Step) -> LossOutput:
    """Return a micro-batch's share of `loss`, in which each row counts with its weight.

    A share is a sum over rows, so `loss` is called on each run of rows of one weight, and need not know of weights.
    """
    if all(example.weight == 1 for example in batch.examples):
        return checked_share(loss, output, batch, step)
    total: dict[str, Any] = {}
    start = 0
    for weight, run in itertools.groupby(batch.examples, lambda example: example.weight):
        rows = list(run)
        entries = slice(start, start := start + sum(map(head.output_count, rows)))
        part = ModelOutput(output.values[entries], {name: extra[entries] for name, extra in output.extras.items()})
        share = checked_share(loss, part, Batch(rows), step)
        for name, value in {**share.metrics, "loss": share.loss}.items():
            total[name] = total.get(name, 0) + weight * value
    return LossOutput(total.pop("loss"), total)
