"""Counts which classes a run's model took for which, from the predictions that its evaluations wrote."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from framework.core.log import read_json_lines
from framework.report.runs import Run
from framework.run.exports import RunExports
from framework.run.layout import PREDICTIONS

MOST_CLASSES_IN_MATRIX = 150
MOST_CLASSES_LISTED = 500
MOST_MISTAKES = 20
_OTHER_ANSWER = "(any other answer)"


class Cell(NamedTuple):
    """The rows of one true class that got one prediction, and their share of that class."""

    rows: int
    share: float
    is_right: bool


class ClassCounts(NamedTuple):
    """How many rows of a class were found and missed, and how many other rows were given it."""

    name: str
    found: int
    missed: int
    wrongly_given: int

    @property
    def f1(self) -> float:
        return 2 * self.found / (2 * self.found + self.missed + self.wrongly_given)


@dataclass(frozen=True)
class Confusion:
    """The predictions for one validation set.

    Attributes:
        pairs: The number of rows for each pair of true classes and predicted classes.
        is_multi_label: Whether a row has any number of classes, so that there is no matrix.
    """

    set_name: str
    step: int
    pairs: Counter[tuple[tuple[str, ...], tuple[str, ...]]]
    is_multi_label: bool

    @cached_property
    def by_class(self) -> list[ClassCounts]:
        """The counts of each class, with the lowest F1 first."""
        found: Counter[str] = Counter()
        missed: Counter[str] = Counter()
        wrong: Counter[str] = Counter()
        for (targets, predictions), rows in self.pairs.items():
            found.update(dict.fromkeys(set(targets) & set(predictions), rows))
            missed.update(dict.fromkeys(set(targets) - set(predictions), rows))
            wrong.update(dict.fromkeys(set(predictions) - set(targets), rows))
        counts = [ClassCounts(name, found[name], missed[name], wrong[name]) for name in found | missed | wrong]
        return sorted(counts, key=lambda one: (one.f1, -one.missed, one.name))[:MOST_CLASSES_LISTED]

    @cached_property
    def mistakes(self) -> list[tuple[tuple[str, str], int]]:
        """The most frequent pairs of a true class and another that was predicted, each with its number of rows."""
        wrong = [(sides, rows) for sides, rows in self.pairs.most_common() if set(sides[0]) != set(sides[1])]
        return [((_joined(target), _joined(predicted)), rows) for (target, predicted), rows in wrong[:MOST_MISTAKES]]

    @cached_property
    def _true_classes(self) -> list[str]:
        return _in_order({name for targets, _ in self.pairs for name in targets})

    @cached_property
    def matrix_columns(self) -> list[str]:
        """The true classes, and then any other predictions. A language model may give too many to show apart."""
        others = _in_order({name for _, names in self.pairs for name in names}.difference(self._true_classes))
        fits = len(self._true_classes) + len(others) <= MOST_CLASSES_IN_MATRIX
        return [*self._true_classes, *(others if fits else [_OTHER_ANSWER])]

    @cached_property
    def matrix(self) -> dict[str, list[Cell]]:
        """A cell for each of `matrix_columns`, by the true class. It is empty if there can be no matrix."""
        if self.is_multi_label or len(self._true_classes) > MOST_CLASSES_IN_MATRIX:
            return {}
        counts: dict[str, Counter[str]] = {name: Counter() for name in self._true_classes}
        for ((target,), (prediction,)), rows in self.pairs.items():
            counts[target][prediction if prediction in self.matrix_columns else _OTHER_ANSWER] += rows
        return {
            target: [Cell(row[name], row[name] / row.total(), name == target) for name in self.matrix_columns]
            for target, row in counts.items()
        }


def confusions_of(run: Run) -> list[Confusion]:
    """Return one for each validation set, if the run has the metric `classification`, from its best or last model."""
    steps = [step for (mode, name), curve in run.curves.items() if _is_f1(mode, name) for step, _ in curve]
    if not steps:
        return []
    best = RunExports(run.path).best_line()
    step = best["step"] if best else max(steps)
    ending = f"-step-{step:08d}.jsonl"
    confusions = []
    for file in sorted((run.path / PREDICTIONS).glob(f"*{ending}")):
        sides = [(line.get("target"), line.get("prediction")) for line in read_json_lines(file)]
        pairs = Counter((_classes(target), _classes(prediction)) for target, prediction in sides)
        is_multi_label = any(isinstance(side, list) for pair in sides for side in pair)
        confusions.append(Confusion(file.name.removesuffix(ending), step, pairs, is_multi_label))
    return confusions


def _is_f1(mode: str, name: str) -> bool:
    return mode == "eval" and name.rpartition("/")[2] == "macro_f1"


def _classes(side: object) -> tuple[str, ...]:
    return tuple(map(str, side)) if isinstance(side, list) else (str(side),)


def _joined(names: Sequence[str]) -> str:
    return ", ".join(names) or "(none)"


def _in_order(names: set[str]) -> list[str]:
    """Sort names, and numbers by their value."""
    return sorted(names, key=lambda name: (len(name) * name.isdecimal(), name))
