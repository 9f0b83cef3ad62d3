"""The loss and the metrics of a validation set, and of any part of its rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import torch

from framework.core import UserError
from framework.core.contracts import checked_metrics
from framework.data import Batch, Example
from framework.engine import Engine, Step
from framework.engine.step import weighted_share
from framework.metrics import Metric
from framework.models import Head, ModelOutput
from framework.objectives import Objective

Outputs = Mapping[str, Any]


@dataclass(eq=False)
class SetResults:
    """Adds up the outputs of rows that are taken as one global batch, so that no batch size changes a result.

    Only a loss that couples rows needs the outputs of all rows in memory.

    Attributes:
        make_step: Returns the `Step` of all the rows. It is None if they have no loss.
    """

    objective: Objective
    engine: Engine
    metrics: Sequence[Metric]
    make_step: Callable[[], Step] | None
    step: Step | None = None
    _kept: list[ModelOutput] = field(default_factory=list)
    _sums: dict[str, float] = field(default_factory=dict)

    def add(self, outputs: Outputs, batch: Batch) -> None:
        """Add what `evaluation_step` has returned for a batch."""
        values_key = self.objective.values_key
        if self.make_step is not None and values_key in outputs:
            extras = {name: outputs[name] for name in self.engine.loaded.packed.head.extra_names}
            output = ModelOutput(outputs[values_key], extras)
            self.step = self.step or self.make_step()
            if self.step.couples_rows:
                self._kept.append(output)
            else:
                self._add_share(output, batch, self.step)
        for metric in self.metrics:
            if "preds" in outputs or not getattr(metric, "needs_text", False):
                metric.add(outputs, batch)

    def results(self) -> dict[str, float]:
        """Return the loss, its own metrics and the others. Call it once."""
        if self.step is not None and self.step.couples_rows:
            self._add_share(ModelOutput.concatenate(self._kept), Batch(list(self.step.rows)), self.step)
        results = dict(self._sums)
        for metric in self.metrics:
            results.update(checked_metrics(metric.evaluate))
        return results

    def _add_share(self, output: ModelOutput, batch: Batch, step: Step) -> None:
        share = weighted_share(self.objective.loss, self.engine.loaded.packed.head, output, batch, step)
        for key, value in {"loss": share.loss, **share.metrics}.items():
            self._sums[key] = self._sums.get(key, 0.0) + float(value)


@dataclass(eq=False)
class EvaluatedSet:
    """Keeps the outputs of a validation set, to give the results of some of its rows without running the model again.

    Attributes:
        build_metrics: Returns fresh metrics for this set.
        step: The `Step` of the whole set, or None if it has no loss.
        parts: The outputs of each batch, with that batch.
    """

    objective: Objective
    engine: Engine
    build_metrics: Callable[[], Sequence[Metric]]
    step: Step | None
    parts: list[tuple[Outputs, Batch]]

    @property
    def rows(self) -> list[Example]:
        return [row for _, batch in self.parts for row in batch.examples]

    @torch.no_grad()
    def results(self, is_chosen: np.ndarray) -> dict[str, float]:
        """Return the results of the `rows` that a mask chooses."""
        masks = np.split(is_chosen, np.cumsum([len(batch.examples) for _, batch in self.parts[:-1]], dtype=int))
        parts = [self._select(*part, mask) for part, mask in zip(self.parts, masks, strict=True) if mask.any()]
        return self._results(parts, self.build_metrics())

    @torch.no_grad()
    def by_row(
        self, build_metrics: Callable[[], Sequence[Metric]]
    ) -> Iterator[tuple[Example, Outputs, dict[str, float]]]:
        """Yield each row with its own outputs and results."""
        for outputs, batch in self.parts:
            for index, row in enumerate(batch.examples):
                part = self._select(outputs, batch, np.arange(len(batch.examples)) == index)
                yield row, part[0], self._results([part], build_metrics())

    def _results(self, parts: Sequence[tuple[Outputs, Batch]], metrics: Sequence[Metric]) -> dict[str, float]:
        rows = [row for _, batch in parts for row in batch.examples]
        whole = self.step
        make_step = None if whole is None else lambda: self.objective.step_of_part(rows, whole, self.engine)
        results = SetResults(self.objective, self.engine, metrics, make_step)
        for outputs, batch in parts:
            results.add(outputs, batch)
        return results.results()

    def _select(self, outputs: Outputs, batch: Batch, mask: np.ndarray) -> tuple[Outputs, Batch]:
        if mask.all():
            return outputs, batch
        selection = _Selection(batch, self.engine.loaded.packed.head, mask)
        return selection.of(outputs), Batch(list(compress(batch.examples, mask)), selection.of(batch.notes))


class _Selection:
    """Takes the entries of some rows from a batch's outputs. An output's length tells how many each row has."""

    def __init__(self, batch: Batch, head: Head, mask: np.ndarray) -> None:
        self.mask = mask
        units: list[Callable[[Example], int]] = [
            lambda row: row.has_gold_answer,
            lambda row: len(row.answers),
            head.output_count,
        ]
        if "entries per row" not in batch.prepared:
            batch.prepared["entries per row"] = [np.array(list(map(unit, batch.examples)), int) for unit in units]
        self.counts_by_length = {int(counts.sum()): counts for counts in batch.prepared["entries per row"]}

    def of(self, outputs: Outputs) -> dict[str, Any]:
        return {name: self._entries(name, value) for name, value in outputs.items()}

    def _entries(self, name: str, value: Any) -> object:
        if isinstance(value, Mapping):
            return self.of(value)
        is_array = isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0
        length = len(value) if is_array or isinstance(value, list | tuple) else None
        if length is None or not (length in self.counts_by_length or length % len(self.mask) == 0):
            raise UserError(
                f"evaluation gives '{name}' for a batch as a whole, so its results cannot be divided by row. Let "
                "evaluation_step return a list or a tensor with an entry for each row."
            )
        indices = np.flatnonzero(self.mask.repeat(self.counts_by_length.get(length, length // len(self.mask))))
        return value[indices] if is_array else [value[index] for index in indices]
