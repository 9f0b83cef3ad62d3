"""Compares the results of several models on the same rows, with an interval for each difference.

The intervals are a paired jackknife. The rows are dealt into blocks, and every result is computed again without each
block in turn. That serves any metric, and for a mean over few rows it is the paired t-interval.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from framework.core import UserError
from framework.metrics.directions import Direction
from framework.trainers.evaluator import Evaluator, qualified
from framework.trainers.row_groups import row_groups
from framework.trainers.set_results import EvaluatedSet

CONFIDENCE = 0.95
MOST_BLOCKS = 40
# With fewer rows, even a model that wins on all of them may have been lucky.
FEWEST_ROWS = 6
_PER_TOKEN = "loss", "ppl", "avg_loss", "token_accuracy"


class Estimate(NamedTuple):
    """A result, and its values without each block of rows. There are none if some block cannot be left out."""

    value: float
    without_blocks: np.ndarray | None


class Difference(NamedTuple):
    """One model's result minus another's, with the bounds of its interval if it has one."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)


@dataclass(frozen=True)
class Measured:
    """What an evaluation has shown of one model.

    Attributes:
        estimates: Its results by name.
        rows: The numbers of the rows of each validation set.
        labels: The number of tokens over which its loss is a mean, or 0 if it is no language model.
    """

    name: str
    estimates: dict[str, Estimate]
    rows: dict[str, list[int]]
    labels: int


def measure(name: str, results: Mapping[str, float], evaluator: Evaluator) -> Measured:
    """Describe the evaluation that has just given `results`. The evaluator must have kept its outputs."""
    replicates: dict[str, np.ndarray | None] = {}
    rows = {}
    for set_name, evaluated in evaluator.kept_sets.items():
        numbers = np.array([row.row for row in evaluated.rows])
        rows[set_name] = np.unique(numbers).tolist()
        groups = row_groups(evaluated.rows, evaluator.engine.cfg.evaluation.group_columns)
        for group, mask in {"": np.ones(len(numbers), bool), **groups}.items():
            for key, values in _without_each_block(evaluated, numbers, mask):
                replicates[qualified(set_name, qualified(group, key))] = values
    labels = 0
    if evaluator.objective.source.task == "text-generation":
        labels = sum(int(data.examples.column("labels").sum()) for data in evaluator.sets.values())
    return Measured(name, {key: Estimate(value, replicates.get(key)) for key, value in results.items()}, rows, labels)


def _without_each_block(
    evaluated: EvaluatedSet, numbers: np.ndarray, is_member: np.ndarray
) -> Iterator[tuple[str, np.ndarray | None]]:
    """Yield each result of the members with its values without each block. The parts of one row stay together."""
    members = np.random.RandomState(0).permutation(np.unique(numbers[is_member]))
    if len(members) < FEWEST_ROWS:
        return
    blocks = np.array_split(members, min(MOST_BLOCKS, len(members)))
    results = [evaluated.results(is_member & ~np.isin(numbers, block)) for block in blocks]
    for key in results[0]:
        values = np.array([one.get(key, math.nan) for one in results])
        yield key, values if np.isfinite(values).all() else None


@dataclass(frozen=True)
class Comparison:
    """The results of several models.

    Attributes:
        directions: Which way each result is better, where that is known.
    """

    models: Sequence[Measured]
    directions: Mapping[str, Direction | None]

    def __post_init__(self) -> None:
        first, *others = self.models
        for model in others:
            for name, rows in first.rows.items():
                if lone := set(rows).symmetric_difference(model.rows[name]):
                    raise UserError(
                        f"{qualified(name, 'row')} {min(lone):,} is evaluated for only one of '{first.name}' and "
                        f"'{model.name}', as are {len(lone) - 1:,} more. Raise preprocessor.max_length, so that both "
                        "keep them, or name the rows in dataset.val."
                    )

    @property
    def keys(self) -> list[str]:
        """The results that all models have."""
        return [key for key in self.models[0].estimates if all(key in model.estimates for model in self.models)]

    def difference(self, key: str, model: Measured, baseline: Measured) -> Difference | None:
        """Return `model`'s result minus `baseline`'s, or None for a mean over tokens that the two cut differently."""
        if model.labels != baseline.labels and key.rpartition("/")[2] in _PER_TOKEN:
            return None
        ours, theirs = (one.estimates[key] for one in (model, baseline))
        value = ours.value - theirs.value
        if ours.without_blocks is None or theirs.without_blocks is None:
            return Difference(value)
        differences = ours.without_blocks - theirs.without_blocks
        freedom = len(differences) - 1
        reach = _student_quantile(freedom) * math.sqrt(freedom * differences.var())
        return Difference(value, value - reach, value + reach)

    def best(self, key: str) -> Measured | None:
        """Return the model with the best result, if the result has a direction and can be compared among all."""
        direction = self.directions.get(key)
        if direction is None or any(self.difference(key, model, self.models[0]) is None for model in self.models):
            return None
        return (max if direction == "max" else min)(self.models, key=lambda model: model.estimates[key].value)

    def to_dict(self) -> dict[str, Any]:
        """Return all results, the best model for each, and the differences between every two models."""
        differences = [
            {"metric": key, "model": model.name, "minus": baseline.name, "difference": found.value}
            | {"low": found.low, "high": found.high}
            for key in self.keys
            for baseline, model in combinations(self.models, 2)
            if (found := self.difference(key, model, baseline))
        ]
        return {
            "confidence": CONFIDENCE,
            "results": {one.name: {key: value for key, (value, _) in one.estimates.items()} for one in self.models},
            "best": {key: best.name for key in self.keys if (best := self.best(key))},
            "differences": differences,
        }


@cache
def _student_quantile(freedom: int) -> float:
    """Return the t at which Student's distribution has `CONFIDENCE` between -t and t."""
    import mpmath

    def excess(t: float) -> float:
        tails = mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t * t), regularized=True)
        return float(tails) - (1 - CONFIDENCE)

    return float(mpmath.findroot(excess, (1, 20), solver="bisect", tol=1e-18, verify=False))
