"""Reads and checks the value of one field.

Each `read_*` function takes a value and its field's name, and raises a `RowError` that names the field and the fix.
"""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from framework.core.limits import TOO_MANY, is_small_literal, spells_too_many_values
from framework.data.layouts.rules import present_rules
from framework.data.readers.row import WrittenFloat

# The keys with which other tools mask or weight a message, a part of its content, or a call.
WEIGHT_KEYS = "weight", "loss_weight", "loss_scale", "loss_mask", "loss", "train", "training"
MEDIA_KEYS = frozenset(
    f"{side}{kind}{plural}"
    for side in ("", "rejected_", "positive_", "negative_")
    for kind in ("image", "video", "audio")
    for plural in ("", "s")
)
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\"""")
# NumPy prints no commas, and Python would join such texts into one.
_NUMPY_TEXTS = re.compile(rf"\s*\[(?:{_QUOTED.pattern})(?:\s+(?:{_QUOTED.pattern}))++\]\s*")
_TRUTH_VALUES = dict.fromkeys(("true", "1", "1.0", "yes"), True) | dict.fromkeys(("false", "0", "0.0", "no"), False)


class RowError(Exception):
    """One row cannot be used. The message gives the cause and the fix, and the caller adds the file and line."""


class MaskedRow(RowError):
    """The row itself asks not to be trained. It is left out and counted, and never stops a run."""


class UndesirableRow(MaskedRow):
    """The row marks its answer as a bad one, and the objective only imitates answers."""


def kind_of(value: object) -> str:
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


def read_text(value: object, name: str) -> str:
    """Return the text in the field `name`, or raise `RowError`. A number counts too, spelled as its file spells it."""
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenFloat):
        return value.text
    if (isinstance(value, int) and not isinstance(value, bool)) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    raise RowError(f"field '{name}' is {kind_of(value)}. It should be text.")


def check_unicode(text: str) -> None:
    """Raise `RowError` if the text has a lone surrogate, since the tokenizer's error would not name the cause."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError("the text holds half of a surrogate pair, such as \\ud83d alone. Remove it.") from None


def read_number(value: object, name: str) -> float:
    """Return the finite number in the field `name`, or raise `RowError`.

    Text is converted, and may have a decimal comma. A truth value counts as 1 or 0.
    """
    if isinstance(value, str) and value.strip().lower() in _TRUTH_VALUES:
        return float(read_truth(value, name))
    number = math.nan
    with suppress(OverflowError, TypeError, ValueError):
        if isinstance(value, str):
            # Python alone would read "1_0" as 10.
            number = math.nan if "_" in value else float(value.replace(",", "."))
        else:
            number = float(value)  # type: ignore[arg-type]  # What it cannot convert is refused below.
    if not math.isfinite(number):
        raise RowError(f"field '{name}' is {_describe_value(value)}. It should be a number.")
    return number


def _describe_value(value: object) -> str:
    return repr(value)[:60] if isinstance(value, str | int) else kind_of(value)


def read_cell(value: object) -> object:
    """Parse a table's cell that holds a list, as JSON or as Python or NumPy prints it. Any other value stays."""
    if isinstance(value, str) and value.lstrip().startswith("[") and not spells_too_many_values(value):
        is_numpys = present_rules().reads_native_forms and _NUMPY_TEXTS.fullmatch(value)
        text = f"[{', '.join(_QUOTED.findall(value))}]" if is_numpys else value.strip()
        for parse in (json.loads, ast.literal_eval) if is_small_literal(value) else (json.loads,):
            with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
                return parse(text)
    return value


def truth_of(value: object) -> bool | None:
    """Return what a value says if it is true or false, 1 or 0, or yes or no, and else None."""
    return _TRUTH_VALUES.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def read_truth(value: object, name: str) -> bool:
    """Read a truth value, written as true or false, 1 or 0, or yes or no."""
    truth = truth_of(value)
    if truth is None:
        raise RowError(
            f"field '{name}' is {_describe_value(value)}. It should be true or false, 1 or 0, or 'yes' or 'no'."
        )
    return truth


def read_json(value: object, name: str) -> object:
    """Read a value that may be stored as JSON text."""
    if isinstance(value, str) and spells_too_many_values(value):
        raise RowError(f"field '{name}': {TOO_MANY}")
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise RowError(f"field '{name}' should hold JSON, but does not parse ({error}). Correct it.") from None


def read_text_or_json(value: object, name: str) -> str:
    """Read a text. An object or a list stands for its JSON, as in a tool's result or a structured answer."""
    if not isinstance(value, Mapping | list):
        return read_text(value, name)
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        raise RowError(
            f"field '{name}' holds a value that JSON lacks, such as NaN or a date. Write it as text."
        ) from None


def read_weight(item: Mapping[str, object], name: str) -> float | None:
    """Return the product of the item's masks and weights, or None if it has none."""
    weight = None
    for key in WEIGHT_KEYS:
        if item.get(key) is not None:
            factor = read_number(item[key], f"{name}.{key}")
            if factor < 0:
                raise RowError(f"field '{name}.{key}' is negative. It should be 0 to leave the text out, or more.")
            weight = factor if weight is None else weight * factor
    return weight


def as_list(value: object) -> list[Any]:
    """Return a list as it is, and any other value as the one item of a list."""
    return value if isinstance(value, list) else [value]


def is_filled(value: object) -> bool:
    """Return whether a field holds anything. Tables and merged data sets leave nulls and empty cells in the others."""
    return value is not None and not (isinstance(value, str | list | dict) and len(value) == 0)


def peek(item: Mapping[str, Any], key: str) -> Any:
    """Return a field's value, or None. Unlike `item.get`, this does not make a row count the field as used."""
    return dict.get(item, key) if isinstance(item, dict) else item.get(key)


def first_filled(item: Mapping[str, object], keys: Iterable[str]) -> str | None:
    """Return the first of `keys` under which the item holds anything. None of them counts as used yet."""
    return next((key for key in keys if key in item and is_filled(peek(item, key))), None)


def first_present(item: Mapping[str, object], keys: Iterable[str]) -> str | None:
    """Return the first of `keys` whose value is not null. Unlike for `first_filled`, it may be empty."""
    return next((key for key in keys if item.get(key) is not None), None)


def media_error(name: str, media_type: str = "") -> RowError:
    """Return the error for a field that holds audio, video, another file, or an image where none can stand."""
    named = media_type or name.rpartition(".")[2]
    if "image" in named:
        problem = "an image, and only a dialogue's questions can show one"
    else:
        kind = next((kind for kind in ("audio", "video") if kind in named), "a file")
        problem = f"{kind}, and only text and images can be trained"
    return RowError(f"field '{name}' holds {problem}. Remove the row, or the field if the text stands without it.")


def holds_anything(value: object) -> bool:
    """Return whether a field of media has any. Merged data sets fill such fields with nulls and empty lists."""
    if isinstance(value, list | tuple):
        return any(map(holds_anything, value))
    return is_filled(value) and not (isinstance(value, str) and value == "[]")
