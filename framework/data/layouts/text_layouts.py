"""The built-in layouts of rows to embed."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from framework.data.layouts.dialogue import RowError, Texts, read_cell, read_messages, read_number, read_text
from framework.data.layouts.parser import Fields, register_built_in
from framework.data.readers.row import plain_name

_NEGATIVES = re.compile(r"(hard_)?(negatives?|neg)(_?\d+)?|negative_messages")


def _text(value: Any, name: str) -> str:
    if isinstance(value, list | Mapping) or name.partition("[")[0].endswith("messages"):  # As ms-swift writes a text.
        value = " ".join(message["content"] for message in read_messages(value, name))
    if not (text := read_text(value, name)).strip():
        raise RowError(f"field '{name}' is empty. Fill it in or remove the row.")
    return text


def _several(value: Any, name: str) -> list[str]:
    """A list of texts, one text, or none."""
    listed = read_cell(value)
    if not isinstance(listed, list) or (listed is not value and any(isinstance(item, int | float) for item in listed)):
        return [] if value is None or (isinstance(value, str) and not value.strip()) else [_text(value, name)]
    if listed and isinstance(listed[0], Mapping):
        return [_text(listed, name)]
    return [_text(item, f"{name}[{index}]") for index, item in enumerate(listed)]


def _category(value: Any, name: str) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).lower() if isinstance(value, bool) else _text(value, name).strip()


def _retrieval(row: Fields, query_name: str, positive_name: str) -> Texts:
    positives = _several(row[positive_name], positive_name)
    if len(positives) != 1:
        raise RowError(f"field '{positive_name}' holds {len(positives)} texts. Write one row for each positive.")
    negatives = [text for name in row if _NEGATIVES.fullmatch(plain_name(name)) for text in _several(row[name], name)]
    texts = [_text(row[query_name], query_name), *positives, *negatives]
    given = {name: row[name] for name in ("score", "label", "category") if row.get(name) not in (None, "")}
    score = read_number(given["score"], "score") if "score" in given else None
    if "label" in given and score is None:  # A number is a score, as in ms-swift, and a word is a class.
        with suppress(RowError):
            score = read_number(given["label"], "label")
            del given["label"]
    name = next((name for name in ("category", "label") if name in given), None)
    return Texts(texts, score, _category(given[name], name) if name else None)


def _scored(row: Fields, first_name: str, second_name: str, score_name: str) -> Texts:
    texts = [_text(row[name], name) for name in (first_name, second_name)]
    return Texts(texts, score=read_number(row[score_name], score_name), symmetric=True)


def _classed(row: Fields, name: str, class_name: str) -> Texts:
    return Texts([_text(row[name], name)], category=_category(row[class_name], class_name), symmetric=True)


register_built_in(
    "embedding",
    {
        "query/positive": _retrieval,
        "anchor/positive": _retrieval,
        "query/pos": _retrieval,
        "messages/positive_messages": _retrieval,
        "sentence1/sentence2/score": _scored,
        "sentence1/sentence2/label": _scored,
        "text/label": _classed,
        "text/category": _classed,
    },
    last_resort=_classed,
    optional_fields=("negatives", "negative", "neg", "negative_messages"),
)
