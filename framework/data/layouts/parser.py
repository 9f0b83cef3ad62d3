"""Finds the layout of a row and reads the row with it. `LAYOUTS` has a group of layouts for each kind of training."""

import copy
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

from framework.core import Registry, first_line
from framework.data.layouts.accounting import TrackedFields, note_unused, remark, unread_keys
from framework.data.layouts.checks import check_answer, check_label, read_checked
from framework.data.layouts.dialogue import Answer, Dialogue, Texts
from framework.data.layouts.image_fields import ALL_IMAGE_FIELDS, has_image_parts, has_marks, with_images
from framework.data.layouts.rules import FieldRules, following, present_rules
from framework.data.layouts.templates import FieldTemplates
from framework.data.layouts.unread import refuse_unread
from framework.data.layouts.unread_images import taken_by_templates
from framework.data.layouts.values import MaskedRow, RowError, holds_anything, is_filled, kind_of, peek, read_number
from framework.data.readers.row import CONFIG_COLUMNS, ColumnsSetting, FieldNames

Fields = Mapping[str, Any]
Answers = Sequence[Answer]
Reader = Callable[..., Answers | Texts]

LAYOUTS = Registry("LAYOUTS")
ROW_WEIGHT_FIELDS = "weight", "sample_weight", "loss_weight", "loss_scale"
_IMITATING_GROUPS = "sft", "gpt3"
_MAX_NAMES_SHOWN = 20
# Layouts under the other names that peers take for a field. They are too many to list, and too vague to try first.
_FALLBACKS: dict[str, list["Layout"]] = {}
_CONDITIONS: dict["Layout", Callable[[Fields], bool]] = {}  # A fallback is tried only on rows that meet its own.


class Layout:
    """One way in which a data set names and arranges the fields of its rows, such as `prompt` and `completion`.

    To add a layout, subclass this, name its `fields`, write `read`, and register the class in the group of the trainer
    that should accept it: "sft", "dpo", "kto" or "embedding". List the file under the config's `plugins`:

        @LAYOUTS.register_module("sft", "question/answer")
        class QuestionAnswer(Layout):
            fields = ("question", "answer")

            def read(self, row):
                question = {"role": "user", "content": row["question"]}
                return [Dialogue([question, {"role": "assistant", "content": row["answer"]}])]

    No setting selects a layout. Among the layouts whose fields a row has, one with all of them filled wins, unless it
    `is_last_resort`, and then one with any of them filled. In a tie, a user's layouts come first. A layout that ships
    with the package is instead an entry in the table at the end of `dialogue_layouts.py` or `text_layouts.py`.

    Attributes:
        fields: The fields that a row must have.
        optional_fields: The other fields that `read` looks at. Table headers and `dataset.columns` recognise them too.
        is_last_resort: Whether its fields also occur, with another meaning, in the rows of other layouts, which then
            win.
        is_built_in: Whether it ships with the package. Tokens are cached only if all layouts of the group do.
    """

    fields: tuple[str, ...] = ()
    optional_fields: tuple[str, ...] = ("system", "history", "input", "tools", "chat_template_kwargs")
    is_last_resort = False
    is_built_in = False

    def read(self, row: Fields) -> Answers | Texts:
        """Read one row.

        Args:
            row: The row's fields after the renaming of `dataset.columns`. It has all of `fields`, but a value may be
                of any type, or None. `read_text` and `read_messages` check and convert one. A field that is not
                taken from it by name is reported as unused, or refused if it holds text or a mask.

        Returns:
            A `Dialogue` for each answer: one for SFT, and the chosen and then the rejected one for DPO. For KTO, each
            says whether it is `desirable`. Text that takes no chat template is a `Document` instead. A row to embed
            is one `Texts`, not a list.

        Raises:
            RowError: The row cannot be used. The message names the field and the fix.
        """
        raise NotImplementedError


class _BuiltInLayout(Layout):
    is_built_in = True

    def __init__(self, name: str, reader: Reader, optional_fields: tuple[str, ...], is_last_resort: bool) -> None:
        self.fields = tuple(name.split("/"))
        self.reader = reader
        self.optional_fields = optional_fields
        self.is_last_resort = is_last_resort

    def read(self, row: Fields) -> Answers | Texts:
        return self.reader(row, *self.fields)


def register_built_in(
    group: str,
    readers: Mapping[str, Reader],
    last_resorts: Collection[str] = (),
    optional_fields: tuple[str, ...] = Layout.optional_fields,
    fallbacks: Mapping[str, Reader] | None = None,
    conditions: Mapping[str, Callable[[Fields], bool]] | None = None,
) -> None:
    """Register a table of layouts, in the order in which they are tried.

    Args:
        group: The group of `LAYOUTS`.
        readers: Maps a layout's name, which is its fields joined by slashes, to a function that takes a row and the
            names of those fields, and returns what `Layout.read` does.
        last_resorts: The names of the layouts that get `is_last_resort`.
        optional_fields: The optional fields of all these layouts.
        fallbacks: Further readers, for rows that no registered layout reads, or reads only in part.
        conditions: For some of the fallbacks, by name, what says whether a row with its fields is of that layout.
    """
    for name, reader in readers.items():
        build = partial(_BuiltInLayout, name, reader, optional_fields, name in last_resorts)
        LAYOUTS.register_module(group, name, module_cls=build)
    _FALLBACKS[group] = [_BuiltInLayout(name, reader, (), False) for name, reader in (fallbacks or {}).items()]
    for name, condition in (conditions or {}).items():
        _CONDITIONS[next(one for one in _FALLBACKS[group] if "/".join(one.fields) == name)] = condition


class ParsedRow(NamedTuple):
    """All that training takes from a row: what its layout has read, its weight, and its extra fields."""

    answers: Answers | Texts
    weight: float
    extras: dict[str, Any]


class RowParser:
    """Renames the fields of a row, finds its layout, and reads it.

    Args:
        group: The group of `LAYOUTS` to choose from, such as "sft".
        columns: The config's `dataset.columns`. It maps a field to the name, or the column number from 0, that the
            data gives it.
        extra_fields: Fields that every row must have besides those of its layout, and that go to `Example.extras`.
        number_fields: Fields that a row may have, which must hold numbers, and go there too.
        advice_without_answer: A sentence that is added to the error of a row that lacks a field or an answer.
        columns_setting: How errors name the setting from which `columns` comes.
    """

    def __init__(
        self,
        group: str,
        columns: Mapping[str, str | int] | None = None,
        extra_fields: Sequence[str] = (),
        number_fields: Sequence[str] = (),
        advice_without_answer: str = "",
        columns_setting: ColumnsSetting = CONFIG_COLUMNS,
    ) -> None:
        self.group = group
        self.advice_without_answer = advice_without_answer
        self.extra_fields = tuple(extra_fields)
        self.number_fields = tuple(number_fields)
        layouts = [build() for build in LAYOUTS.modules[group].values()]
        # A user's layout comes before the built-in ones, which its rows may also fit.
        self.layouts: list[Layout] = sorted(layouts, key=lambda layout: layout.is_built_in)
        self.fallbacks = _FALLBACKS.get(group, [])
        # In a table's header, a name that is also an ordinary word counts only beside another known name.
        required = {name for layout in self.layouts for name in layout.fields}.difference(("conversation", "contents"))
        sure = required.union(
            self.extra_fields, *(layout.optional_fields for layout in self.layouts if not layout.is_built_in)
        )
        self.names = FieldNames(self.field_names, columns or {}, vague=self.field_names - sure, setting=columns_setting)
        self._candidates = lru_cache(maxsize=1000)(self._layouts_within)
        self.rules = FieldRules(named=tuple(self.names.columns))
        self.templates = FieldTemplates({})
        self.metric_fields: tuple[str, ...] = ()

    def under(self, is_strict: bool, ignored: Sequence[str], edition: int = FieldRules.edition) -> Self:
        """Return a parser like this one, with these entries of its `FieldRules`."""
        parser = copy.copy(self)
        parser.rules = replace(self.rules, is_strict=is_strict, ignored=tuple(ignored), edition=edition)
        if not parser.rules.reads_native_forms:  # A column that is spelt "Image" was then no field.
            parser.names = replace(self.names, expected=set(self.names.expected).difference(ALL_IMAGE_FIELDS))
        return parser

    def with_fields(self, templates: FieldTemplates, metric_fields: Sequence[str] = ()) -> Self:
        """Return a parser like this one that writes fields from `templates`, and counts `metric_fields` as used."""
        parser = copy.copy(self)
        parser.templates = templates
        parser.metric_fields = tuple(metric_fields)
        if further := templates.columns.union(metric_fields):
            vague = {*self.names.vague, *set(metric_fields).difference(self.names.expected)} - templates.columns
            parser.names = replace(self.names, expected=further.union(self.names.expected), vague=vague)
        parser.rules = replace(self.rules, named=(*self.rules.named, *templates.sources))
        return parser

    def all_columns(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        """Return a row's fields under the file's names and under ours, without its images."""
        return self._without_images({**row, **self._renamed(row)})

    def _without_images(self, columns: Mapping[Any, Any]) -> dict[str, Any]:
        """Leave out the fields of images, which an example holds by their content, unless they are empty or ignored."""
        fields = [name for name in ALL_IMAGE_FIELDS if name not in self.rules.ignored]
        names = {*fields, *(self.names.columns.get(name) for name in fields)}
        return {str(name): value for name, value in columns.items() if not (name in names and holds_anything(value))}

    @property
    def field_names(self) -> set[str]:
        """The fields that any layout of the group reads, and the extra fields."""
        of_layouts = ((*layout.fields, *layout.optional_fields) for layout in (*self.layouts, *self.fallbacks))
        return set(ROW_WEIGHT_FIELDS).union(self.extra_fields, self.number_fields, *of_layouts)

    def settings(self) -> object:
        """Return, as a JSON value for the cache key, all that decides how a row is read."""
        fields = [dict(self.names.columns), self.extra_fields, self.number_fields]
        fields += [self.templates.sources, self.metric_fields]
        return [repr(type(self)), self.group, fields, asdict(self.rules), self.advice_without_answer]

    def __call__(self, row: object) -> Answers | Texts:
        """Return what the row's layout reads from its fields, or raise `RowError`."""
        with following(self.rules):
            return self._answers(self._visible(row))

    def parse(self, row: object) -> ParsedRow:
        """Read the whole row, and tell the present `accounting` of each field that is left unused."""
        with following(self.rules):
            fields = self._visible(row)
            weight = self._weight(fields)
            given = [name for name in self.number_fields if is_filled(fields.get(name))]
            numbers = {name: read_number(fields[name], name) for name in given}
            answers = self._answers(fields)
            extras = self._read_extras(row) | numbers
            fields.used.update(self.extra_fields)
            if self.rules.is_strict and self.group in _IMITATING_GROUPS and not isinstance(answers, Texts):
                check_label(fields, answers[0], self.rules)
            note_unused(fields, "", fields.used.union(self.metric_fields))
        if self.rules.is_strict and (unread := unread_keys()) and _is_known_kind(answers):
            refuse_unread(unread, answers, self.rules)
        return ParsedRow(answers, weight, extras)

    def _answers(self, fields: TrackedFields) -> Answers | Texts:
        layout = self._layout_of(fields)
        fields.used.update(layout.fields)
        if layout.is_built_in:
            answers = with_images(fields, layout.read(fields))
        else:
            answers = read_checked(type(layout).__name__, layout.read, fields, self.group)
            if _asks_for_images(answers):
                answers = with_images(fields, answers)
        if isinstance(answers, list):
            for index, answer in enumerate(answers):
                is_rejected = index > 0 or (isinstance(answer, Dialogue) and answer.desirable is False)
                check_answer(answer, "/".join(layout.fields), is_rejected, self.advice_without_answer)
        return answers

    def _layouts_within(self, names: tuple[str, ...]) -> tuple[list[Layout], list[Layout]]:
        """Return the registered layouts, and the fallbacks, that need no other fields than these."""
        has_all = set(names).issuperset
        return (
            [layout for layout in self.layouts if has_all(layout.fields)],
            [layout for layout in self.fallbacks if has_all(layout.fields)],
        )

    def _layout_of(self, fields: TrackedFields) -> Layout:
        registered, fallbacks = self._candidates(tuple(fields))
        fallbacks = [one for one in fallbacks if one not in _CONDITIONS or _CONDITIONS[one](fields)]
        if len(registered) == 1 and not fallbacks:
            return registered[0]
        best = max(registered, key=lambda layout: _rank(layout, fields), default=None)
        if best is not None and _rank(best, fields)[1]:
            fallbacks = [one for one in fallbacks if best.is_built_in and set(one.fields) > set(best.fields)]
        if filled := [layout for layout in fallbacks if _rank(layout, fields)[0]]:
            _refuse_ambiguity(filled, fields, self.names.setting)
            return filled[0]
        if best is None and not fallbacks:
            raise RowError(self._explain_no_layout(fields))
        return best or fallbacks[0]

    def _weight(self, fields: TrackedFields) -> float:
        """Return the product of the row's weights. A plain `weight` that holds no number is something else."""
        weight = 1.0
        for name in ROW_WEIGHT_FIELDS:
            if name not in fields or name in self.extra_fields or not is_filled(peek(fields, name)):
                continue
            try:
                factor = read_number(peek(fields, name), name)
            except RowError:
                if name != "weight" or isinstance(peek(fields, name), float):
                    raise
                remark(f"have a '{name}' that is not a number, and so get the weight 1")
                continue
            if factor < 0:
                raise RowError(f"field '{name}' is negative. It should be 0 to leave the row out, or more.")
            if factor == 0:
                raise MaskedRow(f"its '{name}' is 0.")
            if factor == 1 or self.group != "embedding":  # A loss that compares rows has no term for one of them.
                weight *= factor
                fields.used.add(name)
            elif self.rules.is_strict:
                raise RowError(
                    f"field '{name}' weights the row, and losses for embeddings have no term for one row. To train "
                    f"without the weights, set {self.rules.ignoring([name])}."
                )
        return weight

    def _read_extras(self, row: object) -> dict[str, Any]:
        if not self.extra_fields:
            return {}
        fields = self._renamed(row)  # A user's layout may have changed its own copy.
        self._require_extras(fields)
        extras = {}
        for name in self.extra_fields:
            try:
                extras[name] = json.loads(json.dumps(fields[name], allow_nan=False))
            except (RecursionError, TypeError, ValueError) as error:
                raise RowError(
                    f"field '{name}' is not a JSON value ({first_line(error)}). Give it as text, a finite number, "
                    "true, false or null, or a list or an object of those."
                ) from None
        return extras

    def _require_extras(self, fields: Fields) -> None:
        for name in self.extra_fields:
            if name not in fields:
                raise RowError(
                    f"field '{name}' is missing (the row has: {_list_names(fields)}). Add it, or name the field that "
                    f"holds it in {self.names.setting.name}."
                )

    def _visible(self, row: object) -> TrackedFields:
        """Return the renamed fields without those that the config ignores, or that a template has taken up."""
        fields = self._renamed(row)
        taken = self.templates.columns.difference(self.templates.sources)
        if taken and self.rules.reads_native_forms:
            taken = taken_by_templates(fields, taken, self.templates.sources)
        for name in taken:
            fields.pop(name, None)
        if self.rules.ignored:
            hidden = {name: fields.pop(name) for name in self.rules.ignored if name in fields}
            note_unused(hidden, "", ())
        return fields

    def _renamed(self, row: object) -> TrackedFields:
        if not isinstance(row, Mapping):
            raise RowError(f"the row is {kind_of(row)}. It should be an object with named fields.")
        if row and all(
            isinstance(column, Mapping) and str(next(iter(column), "")).isdigit() for column in row.values()
        ):
            raise RowError('it holds whole columns, as pandas writes by default. Save it with orient="records".')
        fields = self.names.renamed(row)
        if self.templates.sources:
            fields |= self.templates.written({**row, **fields})
        return TrackedFields(fields)

    def _explain_no_layout(self, fields: Fields) -> str:
        present = _list_names(fields)
        nearest = max(self.layouts, key=lambda layout: sum(name in fields for name in layout.fields))
        missing = [name for name in nearest.fields if name not in fields]
        if len(missing) < len(nearest.fields):
            suited = "train.type" if self.names.setting == CONFIG_COLUMNS else "the command"
            return (
                f"field '{missing[0]}' is missing (the row has: {present}). Add it, name the field that holds it in "
                f"{self.names.setting.name}, or check that {suited} suits this file. {self.advice_without_answer}"
            ).rstrip()
        known = "; ".join("/".join(layout.fields) for layout in self.layouts)
        return f"no layout has these fields: {present}. Map them with {self.names.setting.name} to one of: {known}."


def _is_known_kind(answers: object) -> bool:
    """Return whether this is what built-in layouts read. A plug-in's own group of layouts may return anything."""
    if isinstance(answers, list | tuple):
        return len(answers) > 0 and all(isinstance(answer, Answer) for answer in answers)
    return isinstance(answers, Texts)


def _asks_for_images(answers: object) -> bool:
    """Return whether a user's layout has left places for images. If not, it may have left those out on purpose."""
    dialogues = [one for one in answers if isinstance(one, Dialogue)] if isinstance(answers, list | tuple) else []
    return any(has_image_parts(one) or (has_marks(one) and present_rules().reads_native_forms) for one in dialogues)


def _list_names(fields: Fields) -> str:
    shown = ", ".join(str(name)[:80] for name in list(fields)[:_MAX_NAMES_SHOWN]) or "none"
    return shown if len(fields) <= _MAX_NAMES_SHOWN else f"{shown} and {len(fields) - _MAX_NAMES_SHOWN:,} more"


def _refuse_ambiguity(layouts: Sequence[Layout], fields: Fields, setting: ColumnsSetting) -> None:
    """Refuse a row in which two fields could each be the question, or each the answer."""
    for other in layouts[1:]:
        for role, name, rival in zip(("prompt", "completion"), layouts[0].fields, other.fields, strict=False):
            if peek(fields, name) != peek(fields, rival) and (name, rival) != ("instruction", "input"):
                mapping = dict(zip(("prompt", "completion"), layouts[0].fields, strict=False))
                advice = f", as in {setting.written(mapping)}" if len(other.fields) == 2 else f" in {setting.name}"
                raise RowError(f"either '{name}' or '{rival}' could be the {role}. Name the right fields{advice}.")


def _rank(layout: Layout, fields: Fields) -> tuple[bool, bool]:
    """Rank a layout by how many of its fields are filled, since merged data sets put nulls in those of other layouts.

    A row that lacks only its answer must be reported, not trained on a `text` field that it happens to have too.
    """
    filled = [is_filled(peek(fields, name)) for name in layout.fields]
    return all(filled) and not layout.is_last_resort, any(filled)
