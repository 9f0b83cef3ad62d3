"""The built-in layouts of rows to classify. The table at the end lists them."""

import re
from dataclasses import dataclass
from itertools import product

from framework.data.layouts.dialogue import Dialogue, Texts
from framework.data.layouts.image_fields import has_image_parts
from framework.data.layouts.messages import read_messages
from framework.data.layouts.parser import Fields, register_built_in
from framework.data.layouts.tools import read_tools
from framework.data.layouts.values import RowError, is_filled, peek, read_cell, read_text

GROUP = "classification"
LABEL_FIELDS = "label", "labels", "category"
INPUT_FIELDS = ("text",), ("messages",), ("sentence",), ("sentence1", "sentence2"), ("premise", "hypothesis")
OPTIONAL_FIELDS = "text_pair", "tools"
_NUMPY_NUMBERS = re.compile(r"\s*\[[\d\s.]*+\]\s*")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0*")
_SEPARATORS = re.compile("[,;|]")


@dataclass(frozen=True)
class Labelled(Texts):
    """A row to classify: a text, a pair of texts or a chat, with its classes.

    Attributes:
        dialogue: The chat, if it is one. `texts` then holds the content of its messages.
        classes: The row's labels as they are written, with numbers as text.
        is_list: Whether the row has a list of labels, which may be empty, and not just one.
    """

    dialogue: Dialogue | None = None
    classes: tuple[str, ...] = ()
    is_list: bool = False


def read_input(row: Fields, *names: str) -> Labelled:
    """Read what is classified from the fields `names`, which are one of `INPUT_FIELDS`."""
    if names == ("messages",):
        dialogue = Dialogue(read_messages(row["messages"], "messages"), tools=read_tools(row.get("tools"), "tools"))
        if has_image_parts(dialogue):
            raise RowError("field 'messages' has an image, and classifiers take only text. Use sft-trainer for it.")
        texts = [message["content"] for message in dialogue.messages]
        if not any(map(str.strip, texts)):
            raise RowError("field 'messages' holds no text. Fill it in or remove the row.")
        return Labelled(texts, dialogue=dialogue)
    if len(names) == 1 and is_filled(peek(row, "text_pair")):
        names = *names, "text_pair"
    texts = [read_text(row[name], name) for name in names]
    for name, text in zip(names, texts, strict=True):
        if not text.strip():
            raise RowError(f"field '{name}' is empty. Fill it in or remove the row.")
    return Labelled(texts)


def _read_labelled(row: Fields, *names: str) -> Labelled:
    *input_names, name = names
    given = read_input(row, *input_names)
    value = read_cell(row[name])
    if isinstance(value, str) and _NUMPY_NUMBERS.fullmatch(value):
        if "..." in value:
            raise RowError(f"field '{name}' is a list that NumPy has shortened with '...'. Write it whole, as JSON.")
        value = value.strip()[1:-1].split()
    if isinstance(value, list):
        classes = tuple(_read_class(item, f"{name}[{index}]") for index, item in enumerate(value))
    elif name == "labels" and isinstance(value, str) and _SEPARATORS.search(value):
        raise RowError(
            f'field \'labels\' is {value!r:.60}, which may be one class or several. Write a list, such as ["a", "b"], '
            "or call the field 'label' if each row has one class."
        )
    else:
        classes = (_read_class(value, name),)
    return Labelled(given.texts, dialogue=given.dialogue, classes=classes, is_list=isinstance(value, list))


def _read_class(value: object, name: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    text = read_text(value, name).strip() if is_filled(value) else ""
    if not text:
        raise RowError(f"field '{name}' is empty. Give the row's class, or [] for none of several, or remove the row.")
    whole = _WHOLE_NUMBER.fullmatch(text)  # pandas writes 1.0 in a column that has had a gap.
    return whole[1] if whole else text


register_built_in(
    GROUP,
    {"/".join((*inputs, label)): _read_labelled for label, inputs in product(LABEL_FIELDS, INPUT_FIELDS)},
    last_resorts=["/".join((*inputs, "category")) for inputs in INPUT_FIELDS],
    optional_fields=OPTIONAL_FIELDS,
)
