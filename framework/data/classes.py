"""Finds a classifier's classes in its rows, and reads each row's labels as some of them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from framework.core import DataError, bullets
from framework.data.dataset import TokenizedSet
from framework.data.targets import ClassLabels

_INTEGER = re.compile(r"-?\d{1,18}")
_FRACTION = re.compile(r"[-+]?\d*\.\d+")
_MOST_NAMES_SHOWN = 8


class LabelCount(NamedTuple):
    """One way in which rows of a set are labelled, with the number of those rows and the place of the first."""

    labels: ClassLabels
    rows: int
    place: str


def count_labels(data: TokenizedSet) -> list[LabelCount]:
    """Return each distinct labelling of a set, in the order of the rows. It loads only one row of each."""
    _, firsts, counts = np.unique(data.examples.column("category"), return_index=True, return_counts=True)
    found = []
    for first, count in sorted(zip(firsts.tolist(), counts.tolist(), strict=True)):
        row = data.examples[first]
        found.append(LabelCount(row.targets_of(ClassLabels), count, row.place))
    return found


@dataclass(frozen=True)
class Classes:
    """What a classifier tells apart.

    Attributes:
        names: The classes, in the order of the head's outputs.
        is_multi_label: Whether an input has any number of them, and not exactly one.
    """

    names: tuple[str, ...]
    is_multi_label: bool = False

    def __str__(self) -> str:
        more = f" and {len(self.names) - _MOST_NAMES_SHOWN:,} more" if self.names[_MOST_NAMES_SHOWN:] else ""
        return ", ".join(repr(name[:40]) for name in self.names[:_MOST_NAMES_SHOWN]) + more

    @cached_property
    def _indices(self) -> dict[str, int]:
        by_name = {name: index for index, name in enumerate(self.names)}
        if any(map(_INTEGER.fullmatch, self.names)):  # A number could then be a name or a position.
            return by_name
        numbers = {str(index): index for index in range(len(self.names))}
        # A row's 2.0 is read as 2.
        whole = {name[:-2]: index for name, index in by_name.items() if _FRACTION.fullmatch(name) and name[-2:] == ".0"}
        return (whole if any(map(_FRACTION.fullmatch, self.names)) else numbers) | by_name

    def index_of(self, label: str) -> int | None:
        """Return the position of the class that a label names or numbers, or None if there is none."""
        return self._indices.get(label)


class LabelReader:
    """Reads the labels of one set.

    Attributes:
        counts: The set's labellings.
        width: The length of its lists if they are vectors of 0 and 1 with a place for each class, and else None.
    """

    def __init__(self, data: TokenizedSet) -> None:
        self.name = data.name
        self.counts = count_labels(data)
        lists = [one.labels.names for one in self.counts]
        widths = {len(names) for names in lists}
        is_binary = all(name in ("0", "1") for names in lists for name in names)
        self.width = widths.pop() if is_binary and len(widths) == 1 and min(widths) > 1 else None

    @property
    def has_lists(self) -> bool:
        return any(one.labels.is_list for one in self.counts)

    def written(self, labels: ClassLabels) -> Sequence[str]:
        """Return a row's labels as names or numbers."""
        if self.width is None:
            return labels.names
        return [str(index) for index, name in enumerate(labels.names) if name == "1"]

    def own_names(self) -> tuple[str, ...]:
        """Return the classes that the rows have, in order. Numbers are ordered by their value."""
        if self.width is not None:
            return tuple(map(str, range(self.width)))
        names = {name for one in self.counts for name in one.labels.names}
        return tuple(sorted(names, key=int if all(map(_INTEGER.fullmatch, names)) else str))

    def indices(self, labels: ClassLabels, classes: Classes) -> list[int]:
        """Return the positions of a row's classes. `problems` must have found none."""
        if self.width is not None:
            return list(map(int, self.written(labels)))
        return sorted({index for name in labels.names if (index := classes.index_of(name)) is not None})

    def problems(self, classes: Classes) -> list[str]:
        """Describe each label that is none of `classes`, and rows that have too many or too few for them."""
        if self.width not in (None, len(classes.names)):
            return [f"{self.counts[0].place}: it marks {self.width} classes, and there are {len(classes.names)}."]
        unknown: dict[str, list[LabelCount]] = defaultdict(list)
        for one in self.counts if self.width is None else ():
            for name in dict.fromkeys(one.labels.names):
                if classes.index_of(name) is None:
                    unknown[name].append(one)
        problems = [f"{name!r:.80}, in {_rows(found)}" for name, found in unknown.items()]
        if not classes.is_multi_label and (
            several := [one for one in self.counts if len(self.written(one.labels)) != 1]
        ):
            problems.append(f"no label or several, in {_rows(several)}. This model gives each row exactly one.")
        return problems

    def refuse_doubtful_numbers(self) -> None:
        """Raise a DataError for labels that look like scores, or like the mark of a row that nobody has labelled."""
        names = self.own_names()
        doubts = {name: "a score and no class" for name in names if _FRACTION.fullmatch(name)}
        if "-1" in names and "2" in names and "-2" not in names:
            doubts["-1"] = "the mark of a row without a label"
        for name, doubt in doubts.items():
            rows = _rows(one for one in self.counts if name in one.labels.names)
            raise DataError(
                f"{self.name} has the label {name}, which looks like {doubt} ({rows}). Correct or remove such rows. If "
                "it is a class, list all classes in model.labels."
            )

    def refuse_near_duplicates(self) -> None:
        """Raise a DataError for classes that differ only in case, Unicode form, spaces, hyphens or a full stop."""
        spellings: dict[str, list[str]] = defaultdict(list)
        for name in self.own_names():
            plain = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
            spellings[re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", plain)].append(name)
        lines = [
            " and ".join(
                f"{name!r} ({_rows(one for one in self.counts if name in one.labels.names)})" for name in names
            )
            for names in spellings.values()
            if len(names) > 1
        ]
        if lines:
            raise DataError(
                f"{self.name} has classes that differ only in their spelling:\n{bullets(lines)}\n"
                "Write each in one way. If they are different classes, list all classes in model.labels."
            )


def _rows(found: Iterable[LabelCount]) -> str:
    first, *others = found
    count = first.rows + sum(one.rows for one in others)
    return f"{count:,} {'row' if count == 1 else 'rows'}, first at {first.place}"
