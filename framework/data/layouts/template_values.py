"""The Jinja environment of `dataset.templates`, in which a column acts the same from a table as from JSON."""

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from jinja2 import StrictUndefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

from framework.data.layouts.values import RowError, read_cell
from framework.data.readers.row import WrittenFloat


class _Null(StrictUndefined):
    """A null. It can be tested for and given a default, and no filter can turn it into the text "None"."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return other is not None

    def __str__(self) -> NoReturn:
        raise RowError("it would write a column that is null")


class _FalseCell(str):
    """What a table has for false or for 0."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return False


class _ListCell(list[Any]):
    """A cell that spells a list. It is written as it stands."""

    text: str

    def __str__(self) -> str:
        return self.text


def template_value(value: object) -> object:
    """Return a column's value as templates get it."""
    if value is None or (isinstance(value, float) and value != value):  # NaN is what pandas has for an empty cell.
        return _Null("a column is null")
    if not isinstance(value, str):
        return value
    if value.strip().lower() in ("false", "0"):
        return _FalseCell(value)
    if isinstance(items := read_cell(value), list):
        cell = _ListCell(items)
        cell.text = value
        return cell
    return value


def _as_text(value: object) -> object:
    """Write a value as its file has it, and not as Python would."""
    if isinstance(value, WrittenFloat | _ListCell):
        return value.text
    if callable(value) and not isinstance(value, StrictUndefined):
        raise RowError("it would write a method of a column, which the column has no key for")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value if isinstance(value, str) else template_value(value)


class _Environment(ImmutableSandboxedEnvironment):
    """In `order.items`, a key wins over the method of that name."""

    def getattr(self, obj: object, attribute: str) -> Any:
        if isinstance(obj, Mapping) and attribute in obj:
            return template_value(obj[attribute])
        return super().getattr(obj, attribute)

    def getitem(self, obj: object, argument: Any) -> Any:
        return template_value(super().getitem(obj, argument))


JINJA = _Environment(undefined=StrictUndefined, keep_trailing_newline=True, finalize=_as_text)
JINJA.tests["none"] = lambda value: value is None or isinstance(value, _Null)
