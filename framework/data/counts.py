"""What became of the rows of a run's data sets, for its summary and its model card."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Self


class LeftOut(StrEnum):
    """Why a row that was read is not in its set."""

    MALFORMED = "malformed"
    TOO_LONG = "too_long"
    MASKED = "masked"
    UNDESIRABLE = "undesirable"
    MAX_ROWS = "max_rows"
    HELD_OUT = "held_out"
    DUPLICATE = "duplicate"
    IN_VALIDATION = "in_validation"

    @property
    def words(self) -> str:
        """What messages call such rows."""
        return _WORDS[self]


_WORDS = {
    LeftOut.MALFORMED: "malformed",
    LeftOut.TOO_LONG: "too long",
    LeftOut.MASKED: "masked",
    LeftOut.UNDESIRABLE: "labelled false",
    LeftOut.MAX_ROWS: "beyond max_rows",
    LeftOut.HELD_OUT: "held out for validation",
    LeftOut.DUPLICATE: "duplicates",
    LeftOut.IN_VALIDATION: "copies of validation rows",
}


@dataclass(frozen=True)
class SetCounts:
    """The account of one data set. A row is a record of a file, however many examples it gives.

    Attributes:
        name: What messages call the set, such as "dataset.train".
        read: The rows that were read, which are those `used` and those `left_out`.
        used: The rows that are trained or evaluated.
        left_out: The number of rows for each reason that applies to any.
        truncated: How many of the used rows were cut to the length limit.
        tokens: The tokens of the used rows. Those that the sequences of a row share count once.
        labels: The tokens of the used rows that have a label or are pooled.
        unused_fields: For each field that was not read, the number of rows in which it holds something.
    """

    name: str
    read: int
    used: int
    left_out: dict[LeftOut, int]
    truncated: int
    tokens: int
    labels: int
    unused_fields: dict[str, int]

    def __str__(self) -> str:
        labels = f", {self.labels:,} with a label" if self.labels else ""
        text = f"{self.name}: {self.read:,} rows read, {self.used:,} used ({self.tokens:,} tokens{labels})"
        if self.left_out:
            text += "; left out: " + ", ".join(f"{count:,} {why.words}" for why, count in self.left_out.items())
        return text + (f"; {self.truncated:,} truncated" if self.truncated else "")

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Return the counts that were stored as JSON."""
        left_out = {LeftOut(why): count for why, count in stored["left_out"].items()}
        return cls(**{**stored, "left_out": left_out})


@dataclass(frozen=True)
class DataCounts:
    """The accounts of a run's training set, and of its validation sets by name."""

    train: SetCounts
    val: dict[str, SetCounts]

    def lines(self) -> list[str]:
        """Return a sentence for each set. It holds nothing of the rows themselves."""
        return [str(counts) for counts in (self.train, *self.val.values())]

    def to_dict(self) -> dict[str, Any]:
        """Return the counts as a JSON value."""
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Return the counts that `to_dict` has given."""
        val = {name: SetCounts.from_dict(counts) for name, counts in stored["val"].items()}
        return cls(SetCounts.from_dict(stored["train"]), val)
