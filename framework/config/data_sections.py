"""The sections `dataset` and `preprocessor`."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from framework.config.checker import Count, Fraction, Name, Natural
from framework.config.fields import Auto, may_change_on_resume, written_as

Entries = Name | dict[str, Any] | list[Name | dict[str, Any]]


@dataclass(frozen=True)
class Dataset:
    """Where the rows come from, and how their files are read."""

    train: Entries | None = field(default=None, metadata=may_change_on_resume())
    """The training data: a file, a glob, a hub data set, or a list of them with weights."""
    val: Entries | None = field(default=None, metadata=may_change_on_resume())
    """The validation data, given like `train`, or several such sets by name."""
    val_ratio: Fraction = 0.0
    """The share of the training rows to hold out for validation, drawn by the seed."""
    val_split: Literal["auto", "prompt", "row"] = field(default="auto", metadata=may_change_on_resume())
    """Whether rows with one `prompt` are held out together, or each `row` alone. `auto` keeps a begun run's choice."""
    max_rows: Count | None = None
    """Uses only this many rows of the training data: the first ones of each file, in proportion to its size."""
    columns: Annotated[dict[str, str | int], written_as(dict[str, Name | Natural] | list[Name | None])] = field(
        default_factory=dict
    )
    """Maps the trainer's field names to the file's column names or positions, or lists the columns' names in order."""
    on_bad_row: Literal["error", "skip"] = field(default="error", metadata=may_change_on_resume())
    """Whether a bad row stops the run, or is left out and listed."""
    encoding: Name | None = field(default=None, metadata=may_change_on_resume())
    """The encoding of files that are not Unicode, such as `cp1252`."""


@dataclass(frozen=True)
class Preprocessor:
    """How rows are turned into tokens."""

    max_length: Count | Auto = "auto"
    """The most tokens in a sequence. `auto` is the model's number of positions, and at most 4,096."""
    overflow: Literal["drop", "truncate", "split", "error"] = "drop"
    """What happens to a row that is longer than `max_length`. `truncate` cuts its end off; `split` cuts text up."""
    train_turns: Literal["all", "last"] = "all"
    """Whether all assistant turns of a row are trained, or only the last one that is not masked."""
    chat_template: Name | None = None
    """In place of the tokenizer's chat template: `chatml`, a model to take it from, a Jinja file, or its text."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The chat template's options for rows that give none, such as `{"enable_thinking": true}`."""
