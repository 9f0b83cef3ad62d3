"""Finds a row's layout. LAYOUTS has a group for each kind of row, and the first layout that fits a row reads it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from framework.core.registry import Registry
from framework.data.layouts.dialogue import Dialogue, Document, RowError, Texts, kind_of
from framework.data.readers.row import FieldNames

Fields = Mapping[str, Any]
Answers = list[Dialogue | Document]

LAYOUTS = Registry("LAYOUTS")


class Layout:
    """Reads rows that have all of `fields` into one dialogue per answer: one for SFT, chosen then rejected for DPO.

    For KTO, each dialogue says whether it is `desirable`. A row to embed is read into `Texts`.
    """

    fields: tuple[str, ...] = ()
    optional_fields: tuple[str, ...] = ("system", "history", "input", "tools", "chat_template_kwargs")
    is_last_resort = False
    """Whether its field also occurs, with another meaning, in the rows of other layouts."""
    is_built_in = False

    def read(self, row: Fields) -> Answers | Texts:
        raise NotImplementedError


class _BuiltIn(Layout):
    is_built_in = True

    def __init__(self, name: str, reader: Callable[..., Any], optional_fields: tuple[str, ...], last: bool) -> None:
        self.fields, self.reader = tuple(name.split("/")), reader
        self.optional_fields, self.is_last_resort = optional_fields, last

    def read(self, row: Fields) -> Answers | Texts:
        return self.reader(row, *self.fields)


def register_built_in(
    group: str,
    readers: Mapping[str, Callable[..., Any]],
    last_resort: Callable[..., Any],
    optional_fields: tuple[str, ...] = Layout.optional_fields,
) -> None:
    """A layout's name is its fields, joined by slashes. Its reader takes a row and those fields' names."""
    for name, reader in readers.items():
        build = partial(_BuiltIn, name, reader, optional_fields, reader is last_resort)
        LAYOUTS.register_module(group, name, module_cls=build)


class RowParser:
    """Renames a row's fields by `columns`, finds its layout in one group of LAYOUTS, and reads it."""

    def __init__(self, group: str, columns: Mapping[str, str | int] | None = None) -> None:
        self.group = group
        layouts = [build() for build in LAYOUTS.modules[group].values()]
        # A user's layout comes before the built-in ones, which its rows may also fit.
        self.layouts: list[Layout] = sorted(layouts, key=lambda layout: layout.is_built_in)
        self.names = FieldNames(self.field_names, columns or {})

    @property
    def field_names(self) -> set[str]:
        return {name for layout in self.layouts for name in (*layout.fields, *layout.optional_fields)}

    def __call__(self, row: Any) -> Answers | Texts:
        if not isinstance(row, Mapping):
            raise RowError(f"the row is {kind_of(row)}. It should be an object with named fields.")
        fields = self.names.renamed(row)
        fitting = [layout for layout in self.layouts if all(name in fields for name in layout.fields)]
        if not fitting:
            raise RowError(self._no_layout(fields))
        layout = max(fitting, key=lambda layout: _fit(layout, fields))
        answers = layout.read(fields)
        for number, answer in enumerate(answers if isinstance(answers, list) else []):
            _check(answer, layout, may_be_blank=number > 0 or getattr(answer, "desirable", None) is False)
        return answers

    def _no_layout(self, fields: Fields) -> str:
        has = ", ".join(map(str, fields)) or "none"
        nearest = max(self.layouts, key=lambda layout: sum(name in fields for name in layout.fields))
        missing = [name for name in nearest.fields if name not in fields]
        if len(missing) < len(nearest.fields):
            return (
                f"field '{missing[0]}' is missing (the row has: {has}). Add it, name the field that holds it in "
                "dataset.columns, or check that train.type suits this file."
            )
        known = "; ".join("/".join(layout.fields) for layout in self.layouts)
        return f"no layout has these fields: {has}. Map them with dataset.columns to one of: {known}."


def _fit(layout: Layout, fields: Fields) -> tuple[bool, bool]:
    """Ranks layouts for a row with nulls, which merged data sets put in the fields of other layouts.

    A row that lacks only its answer must be reported, not trained on a `text` field that it happens to have too.
    """
    filled = [fields[name] not in (None, "") for name in layout.fields]
    return all(filled) and not layout.is_last_resort, any(filled)


def _check(answer: Dialogue | Document, layout: Layout, may_be_blank: bool) -> None:
    names = "/".join(layout.fields)
    if isinstance(answer, Document):
        if not answer.text.strip():
            raise RowError(f"field '{names}' is empty. Fill it in or remove the row.")
        return
    turns = answer.trained_turns
    if not turns:
        raise RowError(f"'{names}' has no assistant turn to train. Add the answer or remove the row.")
    if not any(m["content"].strip() or m.get("tool_calls") for m in answer.messages[: turns[0]]):
        raise RowError(f"'{names}' has no prompt before its first answer. Add one or remove the row.")
    for turn in turns:
        message = answer.messages[turn]
        if not (may_be_blank or message["content"].strip() or message.get("tool_calls")):
            raise RowError(f"'{names}' has an empty answer. Fill it in or remove the row.")
