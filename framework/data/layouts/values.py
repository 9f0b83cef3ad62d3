"""Reads and checks the value of one field.

Each `read_*` function takes a value and its field's name, and raises a `RowError` that names the field and the fix.
"""

import ast
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from framework.data.readers.row import WrittenFloat

WEIGHT_KEYS = "weight", "loss_weight", "loss_scale", "loss_mask", "loss", "train", "training"
"""The keys with which other tools mask or weight a message, a part of its content, or a call."""
MEDIA_KEYS = frozenset(
    f"{side}{kind}{plural}"
    for side in ("", "rejected_", "positive_", "negative_")
    for kind in ("image", "video", "audio")
    for plural in ("", "s")
)
_TRUTH_VALUES = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)


class RowError(Exception):
    """One row cannot be used. The message gives the cause and the fix, and the caller adds the file and line."""


class MaskedRow(RowError):
    """The row itself asks not to be trained. It is left out and counted, and never stops a run."""


def kind_of(value: Any) -> str:
    """Describe a value's type for an error message, as in "field 'x' is a list"."""
    if value is None or isinstance(value, bool | float):
        return json.dumps(value)
    if isinstance(value, str):
        return "text"
    if isinstance(value, int):
        return "a number"
    if isinstance(value, Mapping):
        return "an object"
    if isinstance(value, list):
        return "a list" if value else "empty"
    return type(value).__name__


def read_text(value: Any, name: str) -> str:
    """Read a text. A number counts as one, and is spelled as its file spells it."""
    if type(value) is str:
        return value
    if isinstance(value, WrittenFloat):
        return value.text
    if (isinstance(value, int) and not isinstance(value, bool)) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    if not isinstance(value, str):
        raise RowError(f"field '{name}' is {kind_of(value)}. It should be text.")
    return value


def check_unicode(text: str) -> None:
    """Raise `RowError` if the text has a lone surrogate, since the tokenizer's error would not name the cause."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError("the text holds half of a surrogate pair, such as \\ud83d alone. Remove it.") from None


def read_number(value: Any, name: str) -> float:
    """Read a finite number, which a table may write with a decimal comma. A truth value counts as 1 or 0."""
    if isinstance(value, str) and value.strip().lower() in _TRUTH_VALUES:
        return float(read_truth(value, name))
    try:
        if isinstance(value, str):
            # Python alone would read "1_0" as 10.
            number = math.nan if "_" in value else float(value.replace(",", "."))
        else:
            number = float(value)
    except (OverflowError, TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise RowError(f"field '{name}' is {_describe_value(value)}. It should be a number.")
    return number


def _describe_value(value: Any) -> str:
    return repr(value)[:60] if isinstance(value, str | int) else kind_of(value)


def read_cell(value: Any) -> Any:
    """Parse a table's cell that holds a list, as JSON or as Python prints it. Return any other value unchanged."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                return parse(value.strip())
    return value


def read_truth(value: Any, name: str) -> bool:
    """Read a truth value, written as true or false, 1 or 0, or yes or no."""
    spelling = str(value).strip().lower() if isinstance(value, str | int | float) else None
    if spelling not in _TRUTH_VALUES:
        raise RowError(
            f"field '{name}' is {_describe_value(value)}. It should be true or false, 1 or 0, or 'yes' or 'no'."
        )
    return _TRUTH_VALUES[spelling]


def read_json(value: Any, name: str) -> Any:
    """Read a value that may be stored as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise RowError(f"field '{name}' should hold JSON, but does not parse ({error}). Correct it.") from None


def read_text_or_json(value: Any, name: str) -> str:
    """Read a text. An object or a list stands for its JSON, as in a tool's result or a structured answer."""
    if not isinstance(value, Mapping | list):
        return read_text(value, name)
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        raise RowError(
            f"field '{name}' holds a value that JSON lacks, such as NaN or a date. Write it as text."
        ) from None


def read_weight(item: Mapping[str, Any], name: str) -> float | None:
    """Return the product of the item's masks and weights, or None if it has none."""
    weight = None
    for key in WEIGHT_KEYS:
        if item.get(key) is not None:
            factor = read_number(item[key], f"{name}.{key}")
            if factor < 0:
                raise RowError(f"field '{name}.{key}' is negative. It should be 0 to leave the text out, or more.")
            weight = factor if weight is None else weight * factor
    return weight


def is_filled(value: Any) -> bool:
    """Return whether a field holds anything. Tables and merged data sets leave nulls and empty cells in the others."""
    return value is not None and not (isinstance(value, str | list | dict) and len(value) == 0)


def first_filled(item: Mapping[str, Any], keys: Iterable[str]) -> str | None:
    """Return the first of `keys` under which the item holds anything."""
    return next((key for key in keys if key in item and is_filled(item[key])), None)


def media_error(name: str) -> RowError:
    return RowError(
        f"field '{name}' holds a picture, a sound or another file, and only text can be trained. Remove the row, or "
        "the field if the text stands without it."
    )
