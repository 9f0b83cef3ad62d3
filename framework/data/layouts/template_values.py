"""The Jinja environment of `dataset.templates`, in which a column acts the same from a table as from JSON."""

import json
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from jinja2 import StrictUndefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

from framework.data.layouts.values import RowError, read_cell
from framework.data.readers.row import WrittenFloat

_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FRACTION = re.compile(r"-?(0|[1-9][0-9]*)\.[0-9]+")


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


class _TruthCell(str):
    """What a table has for true or for false."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __bool__(self) -> bool:
        return self.lower() == "true"

    def __eq__(self, other: object) -> bool:
        return bool(self) == other if isinstance(other, bool) else str(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other


def _numeric(operation: Callable[[Any, Any], object]) -> Callable[..., Any]:
    """Return a method of `_NumberCell` that works on its value with another number, and else on its text."""

    def method(cell: "_NumberCell", other: object) -> object:
        if isinstance(other, _NumberCell | int | float):
            return operation(cell.value, other.value if isinstance(other, _NumberCell) else other)
        return operation(str(cell), other)

    return method


def _reflected(operation: Callable[[Any, Any], object]) -> Callable[..., Any]:
    return _numeric(lambda own, other: operation(other, own))


class _NumberCell(str):
    """Text that spells a number. It is compared and added as one, and is text for all else."""

    __slots__ = ()
    __hash__ = str.__hash__
    __eq__ = _numeric(operator.eq)
    __ne__ = _numeric(operator.ne)
    __lt__ = _numeric(operator.lt)
    __le__ = _numeric(operator.le)
    __gt__ = _numeric(operator.gt)
    __ge__ = _numeric(operator.ge)
    __add__ = _numeric(operator.add)
    __sub__ = _numeric(operator.sub)
    __mul__ = _numeric(operator.mul)
    __truediv__ = _numeric(operator.truediv)
    __radd__ = _reflected(operator.add)
    __rsub__ = _reflected(operator.sub)
    __rmul__ = _reflected(operator.mul)
    __rtruediv__ = _reflected(operator.truediv)

    @property
    def value(self) -> int | float:
        return json.loads(self)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)  # type: ignore[arg-type]  # A fraction is refused.


class _Fraction(WrittenFloat):
    """A file's number, which a filter too gets as it is written."""

    __slots__ = ()

    def __str__(self) -> str:
        return self.text


class _ListCell(list[Any]):
    """A cell that spells a list. It is written as it stands."""

    text: str

    def __str__(self) -> str:
        return self.text


def template_value(value: object) -> object:
    """Return a column's value as templates get it."""
    if value is None or (isinstance(value, float) and value != value):  # NaN is what pandas has for an empty cell.
        return _Null("a column is null")
    if isinstance(value, WrittenFloat):
        return int(value.text) if _WHOLE_NUMBER.fullmatch(value.text) else _fraction(value)
    if not isinstance(value, str):
        return value
    if value.lower() in ("false", "true"):
        return _TruthCell(value)
    if _WHOLE_NUMBER.fullmatch(value) or _FRACTION.fullmatch(value):
        return _NumberCell(value)
    if isinstance(items := read_cell(value), list):
        cell = _ListCell(items)
        cell.text = value
        return cell
    return value


def _fraction(number: WrittenFloat) -> _Fraction:
    """A workbook's number may be shown as text that is none, such as 12%."""
    cell = _Fraction(repr(float(number)))
    cell.text = number.text
    return cell


def _as_json(value: object, indent: int | None = None) -> str:
    """Jinja's own filter writes JSON for HTML, with sorted keys and many escapes."""
    return json.dumps(None if isinstance(value, _Null) else value, ensure_ascii=False, indent=indent)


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
JINJA.filters["tojson"] = _as_json
