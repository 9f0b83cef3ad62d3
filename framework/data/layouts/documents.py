"""Reads the texts that are embedded or ranked. A document is its title and its text, wherever it stands."""

from collections.abc import Mapping
from typing import Any, Self

from framework.data.layouts.accounting import note_unused
from framework.data.layouts.messages import is_message, read_messages
from framework.data.layouts.rules import present_rules
from framework.data.layouts.values import RowError, first_present, is_filled, peek, read_cell, read_text

TITLE = "title"
BODY_FIELDS = "text", "document", "passage", "content", "contents", "body"


class JoinedText(str):
    """A text after its title or its instruction, with a space between them. It still knows its parts.

    Attributes:
        body: The text alone.
        instruction: The system message before it, or "" if it has a title instead.
    """

    __slots__ = ("body", "instruction")
    body: str
    instruction: str

    def __new__(cls, body: str, title: str = "", instruction: str = "") -> Self:
        text = super().__new__(cls, f"{instruction} {body}" if instruction else f"{title} {body}".strip())
        text.body = body
        text.instruction = instruction
        return text

    def __getnewargs__(self) -> tuple[str]:
        return (str(self),)


def split_instruction(text: str) -> tuple[str, str]:
    """Return a text's instruction, which is "" if it has none, and the rest of it."""
    if isinstance(text, JoinedText) and text.instruction:
        return text.instruction, text.body
    return "", text


def document_in(fields: Mapping[str, Any], name: str, query: str = "") -> Any:
    """Return the field `name` of a row. If it is one document in plain text, the row's `title` is put before it.

    Anything else, such as a list or an object with a title of its own, comes back as it is, for `read_documents`.
    So does a document whose row has the title of its `query`, which would give the match away.
    """
    value = fields[name]
    title = peek(fields, TITLE)
    if not (is_filled(title) and present_rules().reads_native_forms and isinstance(value, str | None)):
        return value
    if _listed(value) is not None or query.strip() == str(title).strip() or query.startswith(f"{title}\n"):
        return value
    return _titled(fields, value or "", TITLE)


def is_document(value: object) -> bool:
    """Return whether a value is an object that stands for a document, such as `{"title": ..., "text": ...}`."""
    if not isinstance(value, Mapping) or is_message(value) or not present_rules().reads_native_forms:
        return False
    return "from" not in value and first_present(value, (TITLE, *BODY_FIELDS)) is not None


def read_document(value: object, name: str) -> str:
    """Read one text: plain, as an object with a title, or as ms-swift's messages. It may be empty."""
    if is_document(value):
        assert isinstance(value, Mapping)
        if value.keys().isdisjoint(BODY_FIELDS):
            raise RowError(f"field '{name}' has a 'title' and no 'text'. Add or rename that, which may be empty.")
        filled = [key for key in BODY_FIELDS if is_filled(value.get(key))][:1]
        note_unused(value, name, (TITLE, *filled))
        body = read_text(value[filled[0]], f"{name}.{filled[0]}") if filled else ""
        return _titled(value, body, f"{name}.{TITLE}")
    if not isinstance(value, list | Mapping) and not name.partition("[")[0].endswith("messages"):
        return read_text(value, name)
    first, *others = read_messages(value, name)
    if first["role"] == "system" and first["content"] and others and present_rules().reads_native_forms:
        return JoinedText(" ".join(message["content"] for message in others), instruction=first["content"])
    return " ".join(message["content"] for message in (first, *others))


def read_filled_document(value: object, name: str) -> str:
    """Read one text as `read_document` does, and refuse it if it is blank."""
    text = read_document(value, name)
    if not split_instruction(text)[1].strip():
        raise RowError(f"field '{name}' is empty. Fill it in or remove the row.")
    return text


def read_documents(value: object, name: str) -> list[str]:
    """Read a field that holds any number of texts, none of which may be blank."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    items = _listed(value)
    if items is None:
        return [read_filled_document(value, name)]
    if items and isinstance(items[0], Mapping) and not is_document(items[0]):
        return [read_filled_document(items, name)]  # These are the messages of one text.
    return [read_filled_document(item, f"{name}[{index}]") for index, item in enumerate(items)]


def _listed(value: object) -> list[Any] | None:
    """Return the list that a value is or spells, or else None. A text such as "[1]" only looks like one."""
    items = value if isinstance(value, JoinedText) else read_cell(value)
    if not isinstance(items, list) or (isinstance(value, str) and any(isinstance(item, int | float) for item in items)):
        return None
    return items


def _titled(fields: Mapping[str, Any], body: str, name: str) -> str:
    title = read_text(fields[TITLE], name) if is_filled(peek(fields, TITLE)) else ""
    return JoinedText(body, title) if title.strip() else body
