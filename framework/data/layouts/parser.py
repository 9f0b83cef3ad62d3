"""Finds the layout of a row and reads the row with it. `LAYOUTS` has a group of layouts for each kind of training."""

import json
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from framework.core.errors import first_line
from framework.core.registry import Registry
from framework.data.layouts.dialogue import Dialogue, Document, RowError, Texts, kind_of
from framework.data.readers.row import FieldNames

Fields = Mapping[str, Any]
Answers = list[Dialogue | Document]

LAYOUTS = Registry("LAYOUTS")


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
    """

    fields: tuple[str, ...] = ()
    """The fields that a row must have."""
    optional_fields: tuple[str, ...] = ("system", "history", "input", "tools", "chat_template_kwargs")
    """The other fields that `read` looks at. Table headers and `dataset.columns` recognise them too."""
    is_last_resort = False
    """Whether its fields also occur, with another meaning, in the rows of other layouts, which then win."""
    is_built_in = False
    """Whether it ships with the package. Tokens are cached only if all layouts of the group do."""

    def read(self, row: Fields) -> Answers | Texts:
        """Read one row.

        Args:
            row: The row's fields after the renaming of `dataset.columns`. It has all of `fields`, but a value may be
                of any type, or None. `read_text` and `read_messages` check and convert one.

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

    def __init__(
        self, name: str, reader: Callable[..., Any], optional_fields: tuple[str, ...], is_last_resort: bool
    ) -> None:
        self.fields = tuple(name.split("/"))
        self.reader = reader
        self.optional_fields = optional_fields
        self.is_last_resort = is_last_resort

    def read(self, row: Fields) -> Answers | Texts:
        return self.reader(row, *self.fields)


def register_built_in(
    group: str,
    readers: Mapping[str, Callable[..., Any]],
    last_resort: Callable[..., Any] | None = None,
    optional_fields: tuple[str, ...] = Layout.optional_fields,
) -> None:
    """Register a table of layouts, in the order in which they are tried.

    Args:
        group: The group of `LAYOUTS`.
        readers: Maps a layout's name, which is its fields joined by slashes, to a function that takes a row and the
            names of those fields, and returns what `Layout.read` does.
        last_resort: The reader whose layouts get `is_last_resort`, if there is one.
        optional_fields: The optional fields of all these layouts.
    """
    for name, reader in readers.items():
        build = partial(_BuiltInLayout, name, reader, optional_fields, reader is last_resort)
        LAYOUTS.register_module(group, name, module_cls=build)


class RowParser:
    """Renames the fields of a row, finds its layout, and reads it.

    Args:
        group: The group of `LAYOUTS` to choose from, such as "sft".
        columns: The config's `dataset.columns`. It maps a field to the name, or the column number from 0, that the
            data gives it.
        extra_fields: Fields that every row must have besides those of its layout, and that go to `Example.extras`.
    """

    def __init__(
        self, group: str, columns: Mapping[str, str | int] | None = None, extra_fields: Sequence[str] = ()
    ) -> None:
        self.group = group
        self.extra_fields = tuple(extra_fields)
        layouts = [build() for build in LAYOUTS.modules[group].values()]
        # A user's layout comes before the built-in ones, which its rows may also fit.
        self.layouts: list[Layout] = sorted(layouts, key=lambda layout: layout.is_built_in)
        self.names = FieldNames(self.field_names, columns or {})

    @property
    def field_names(self) -> set[str]:
        """The fields that any layout of the group reads, and the extra fields."""
        layout_fields = {name for layout in self.layouts for name in (*layout.fields, *layout.optional_fields)}
        return layout_fields.union(self.extra_fields)

    def __call__(self, row: Any) -> Answers | Texts:
        """Return what the row's layout reads from its fields, or raise `RowError`."""
        fields = self._renamed(row)
        candidates = [layout for layout in self.layouts if all(name in fields for name in layout.fields)]
        if not candidates:
            raise RowError(self._explain_no_layout(fields))
        layout = max(candidates, key=lambda layout: _rank(layout, fields))
        answers = layout.read(fields) if layout.is_built_in else _read_checked(layout, fields, self.group)
        if isinstance(answers, list):
            for index, answer in enumerate(answers):
                is_rejected = index > 0 or getattr(answer, "desirable", None) is False
                _check_answer(answer, layout, may_be_blank=is_rejected)
        return answers

    def read_extras(self, row: Any) -> dict[str, Any]:
        """Return the row's extra fields as plain JSON values. Raise `RowError` if one is missing or is not JSON."""
        if not self.extra_fields:
            return {}
        fields = self._renamed(row)
        extras = {}
        for name in self.extra_fields:
            if name not in fields:
                raise RowError(
                    f"field '{name}' is missing (the row has: {_list_names(fields)}). Add it, or name the field that "
                    "holds it in dataset.columns."
                )
            try:
                extras[name] = json.loads(json.dumps(fields[name], allow_nan=False))
            except (RecursionError, TypeError, ValueError) as error:
                raise RowError(
                    f"field '{name}' is not a JSON value ({first_line(error)}). Give it as text, a finite number, "
                    "true, false or null, or a list or an object of those."
                ) from None
        return extras

    def _renamed(self, row: Any) -> Fields:
        if not isinstance(row, Mapping):
            raise RowError(f"the row is {kind_of(row)}. It should be an object with named fields.")
        return self.names.renamed(row)

    def _explain_no_layout(self, fields: Fields) -> str:
        present = _list_names(fields)
        nearest = max(self.layouts, key=lambda layout: sum(name in fields for name in layout.fields))
        missing = [name for name in nearest.fields if name not in fields]
        if len(missing) < len(nearest.fields):
            return (
                f"field '{missing[0]}' is missing (the row has: {present}). Add it, name the field that holds it in "
                "dataset.columns, or check that train.type suits this file."
            )
        known = "; ".join("/".join(layout.fields) for layout in self.layouts)
        return f"no layout has these fields: {present}. Map them with dataset.columns to one of: {known}."


def _list_names(fields: Fields) -> str:
    return ", ".join(map(str, fields)) or "none"


def _rank(layout: Layout, fields: Fields) -> tuple[bool, bool]:
    """Rank a layout by how many of its fields are filled, since merged data sets put nulls in those of other layouts.

    A row that lacks only its answer must be reported, not trained on a `text` field that it happens to have too.
    """
    filled = [fields[name] not in (None, "") for name in layout.fields]
    return all(filled) and not layout.is_last_resort, any(filled)


def _read_checked(layout: Layout, fields: Fields, group: str) -> Answers | Texts:
    """Read a row with a user's layout, and report the layout's mistakes as that row's, before any training."""
    name = type(layout).__name__
    try:
        result = layout.read(fields)
    except RowError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = frames[1] if len(frames) > 1 else frames[0]  # The first is this function, and the second is `read`.
        raise RowError(
            f"the layout {name} raised {type(error).__name__} ({first_line(error)}) at {frame.filename}, line "
            f"{frame.lineno}. Correct the row or the layout."
        ) from error
    if problem := _result_problem(result, group):
        raise RowError(f"the layout {name} returned {problem}.")
    return result


def _result_problem(result: Any, group: str) -> str | None:
    """Say how a layout's result differs from what its group takes, or return None if it does not."""
    if group == "embedding":
        if isinstance(result, Texts) and result.texts and all(isinstance(text, str) for text in result.texts):
            return None
        return f"{result!r:.80}. It should return one Texts, with a list of strings"
    is_answers = isinstance(result, list | tuple) and all(isinstance(one, Dialogue | Document) for one in result)
    if not is_answers or not result:
        if group not in ("sft", "gpt3", "dpo", "kto"):  # A plug-in's group may have an encoder of its own.
            return None
        return f"{result!r:.80}. It should return a list with a Dialogue for each answer"
    if group == "dpo" and len(result) != 2:
        return f"a list of {len(result)}. It should return two answers: the chosen, then the rejected"
    if group == "kto" and any(getattr(answer, "desirable", None) is None for answer in result):
        return "an answer without a label. Each should be a Dialogue with desirable=True or False"
    return next(filter(None, map(_answer_problem, result)), None)


def _answer_problem(answer: Any) -> str | None:
    if isinstance(answer, Document):
        return None if isinstance(answer.text, str) else f"a Document of {kind_of(answer.text)}. Use read_text"
    messages = answer.messages
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        return "a Dialogue that does not hold a list of messages. Use read_messages"
    for message in messages:
        for key in ("role", "content"):
            if not isinstance(message.get(key), str):
                return f"a message whose '{key}' is {kind_of(message.get(key))}. Use read_text or read_messages"
    return None


def _check_answer(answer: Dialogue | Document, layout: Layout, may_be_blank: bool) -> None:
    names = "/".join(layout.fields)
    if isinstance(answer, Document):
        if not answer.text.strip():
            raise RowError(f"field '{names}' is empty. Fill it in or remove the row.")
        return
    turns = answer.trained_turns
    if not turns:
        raise RowError(f"'{names}' has no assistant turn to train. Add the answer or remove the row.")
    if all(map(_is_blank, answer.messages[: turns[0]])):
        raise RowError(f"'{names}' has no prompt before its first answer. Add one or remove the row.")
    if not may_be_blank and any(_is_blank(answer.messages[turn]) for turn in turns):
        raise RowError(f"'{names}' has an empty answer. Fill it in or remove the row.")


def _is_blank(message: Mapping[str, Any]) -> bool:
    return not message["content"].strip() and not message.get("tool_calls")
