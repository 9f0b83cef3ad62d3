"""The sections `dataset` and `preprocessor`."""

import datetime
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pydantic

from framework.config.checker import Count, Fraction, Name, Natural
from framework.config.fields import Auto, may_change_on_resume, written_as

Entries = Name | dict[str, Any] | list[Name | dict[str, Any]]


def _checked_date(value: str) -> str:
    return value if value == "auto" else datetime.date.fromisoformat(value).isoformat()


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
    """Uses only this many rows of the training data: from each file in proportion to its size."""
    sample: Literal["random", "first"] = "random"
    """Whether `max_rows`, here and in an entry, takes a seeded sample of a file's rows or its `first` ones."""
    columns: Annotated[dict[str, str | int], written_as(dict[str, Name | Natural] | list[Name | None])] = field(
        default_factory=dict
    )
    """Maps the trainer's field names to the file's column names or positions, or lists the columns' names in order."""
    templates: dict[Name, str] = field(default_factory=dict)
    """Writes fields from a row's columns with Jinja, as in `{"prompt": "Translate: {{ source }}"}`."""
    drop_duplicates: bool = False
    """Whether a row that repeats an earlier one of its set is left out."""
    drop_leaks: bool = False
    """Whether a training row that a validation set has too is left out of training."""
    ignore_fields: list[Name] = field(default_factory=list, metadata=may_change_on_resume())
    """Fields of a row that are not to be read, and unknown keys inside one, such as `messages[].masked`."""
    rules: Literal[1, 2, 3, 4] = 4
    """The edition of the rules by which rows are read and checked. A run that began under an earlier one keeps it."""
    on_bad_row: Literal["error", "skip"] = field(default="error", metadata=may_change_on_resume())
    """Whether a bad row stops the run, or is left out and listed."""
    encoding: Name | None = field(default=None, metadata=may_change_on_resume())
    """The encoding of files that are not Unicode, such as `cp1252`."""
    image_folder: Name | None = field(default=None, metadata=may_change_on_resume())
    """The folder from which the paths of images are taken, in place of that of their row's file."""
    fetch_images: bool = field(default=False, metadata=may_change_on_resume())
    """Whether an image that a row names by an http or https URL is downloaded."""


@dataclass(frozen=True)
class Preprocessor:
    """How rows are turned into tokens."""

    max_length: Count | Auto = "auto"
    """The most tokens in a sequence. `auto` is the model's number of positions."""
    overflow: Literal[
        "auto", "drop", "truncate", "truncate_prompt", "truncate_start", "truncate_both", "split", "error"
    ] = "auto"
    """What happens to a longer row. `auto` truncates texts to embed or rank, and drops at most 1% of other rows."""
    train_turns: Literal["all", "last", "whole"] = "all"
    """What is trained: `all` assistant turns, the `last` that is not masked, or the `whole` dialogue."""
    max_turns: Count | None = field(default=256, metadata=may_change_on_resume())
    """The most trained turns in a dialogue, if the template rewrites earlier turns and so each needs a pass."""
    system_prompt: Name | None = None
    """The system prompt of dialogues that have none."""
    markers: Literal["text", "tokens"] = "text"
    """Whether a turn marker that is typed inside a text stays `text`, or becomes the template's own token."""
    unrendered: Literal["error", "drop"] = field(default="error", metadata=may_change_on_resume())
    """Whether a row is refused if the chat template leaves out its reasoning or other text, or trained without that."""
    date: Annotated[str, pydantic.AfterValidator(_checked_date)] = field(
        default="auto", metadata=may_change_on_resume()
    )
    """The day that a chat template takes for today, such as `2025-03-01`. `auto` is the run's first day."""
    chat_template: Name | None = None
    """In place of the tokenizer's chat template: `chatml`, a model to take it from, a Jinja file, or its text."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The chat template's options for rows that give none, such as `{"enable_thinking": true}`."""
    image: dict[str, Any] = field(default_factory=dict)
    """Options for the model's image processor, under their own names, such as `{"max_pixels": 262144}`."""
    image_cache_gb: Annotated[float, pydantic.Field(ge=0)] = field(default=10.0, metadata=may_change_on_resume())
    """The most disk space that the cached features of a frozen tower take. 0 keeps none."""
