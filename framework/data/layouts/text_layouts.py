"""The built-in layouts of rows to embed or to rerank. The table at the end lists them."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from framework.data.layouts.dialogue import Texts
from framework.data.layouts.messages import read_messages
from framework.data.layouts.parser import Fields, register_built_in
from framework.data.layouts.rules import present_rules
from framework.data.layouts.values import RowError, as_list, peek, read_cell, read_number, read_text
from framework.data.readers.row import normalize_name

_NEGATIVE_FIELD = re.compile(r"(hard_)?(negatives?|neg)(_?\d+)?|negative_messages")


def _read_one_text(value: object, name: str) -> str:
    # ms-swift writes a text as a list of messages.
    if isinstance(value, list | Mapping) or name.partition("[")[0].endswith("messages"):
        value = " ".join(message["content"] for message in read_messages(value, name))
    text = read_text(value, name)
    if not text.strip():
        raise RowError(f"field '{name}' is empty. Fill it in or remove the row.")
    return text


def _read_text_list(value: object, name: str) -> list[str]:
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    items = read_cell(value)
    # A text such as "[1]" only looks like a list.
    if not isinstance(items, list) or (isinstance(value, str) and any(isinstance(item, int | float) for item in items)):
        return [_read_one_text(value, name)]
    if items and isinstance(items[0], Mapping):
        return [_read_one_text(items, name)]  # These are the messages of one text.
    return [_read_one_text(item, f"{name}[{index}]") for index, item in enumerate(items)]


def _read_category(value: object, name: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return _read_one_text(value, name).strip()


def _read_score_and_category(row: Fields) -> tuple[float | None, str | None]:
    """Read the optional fields of a retrieval row. A `label` is the score if it is a number, as in ms-swift."""
    given = {name: peek(row, name) for name in ("score", "label", "category") if peek(row, name) not in (None, "")}
    score = None
    if "score" in given:
        score = read_number(row["score"], "score")
    elif "label" in given:
        with suppress(RowError):  # A label that is a word may be a class.
            read_number(given["label"], "label")
            score = read_number(row["label"], "label")
            del given["label"]
    # The documents of a class all count as matches for its queries, which a column of broad topics does not mean.
    rules = present_rules()
    if peek(row, "match_class") not in (None, "") and "category" not in rules.named:
        # `espalier mine` writes the class under both names.
        is_repeated = given.get("category") == row["match_class"]
        return score, _read_category(row["category" if is_repeated else "match_class"], "match_class")
    for name in ("category", "label"):
        if name in given and (name in rules.named or not rules.is_strict):
            return score, _read_category(row[name], name)
    return score, None


def _read_retrieval(row: Fields, query_name: str, positive_name: str) -> Texts:
    positives = _read_text_list(row[positive_name], positive_name)
    if not positives:
        raise RowError(f"field '{positive_name}' holds 0 texts. Add a positive or remove the row.")
    negatives = []
    for name in row:
        if _NEGATIVE_FIELD.fullmatch(normalize_name(name)):
            negatives += _read_text_list(row[name], name)
    query = _read_one_text(row[query_name], query_name)
    score, category = _read_score_and_category(row)
    return Texts([query, positives[0], *negatives], score, category, more_positives=tuple(positives[1:]))


def _read_scored_pair(row: Fields, first_name: str, second_name: str, score_name: str) -> Texts:
    texts = [_read_one_text(row[name], name) for name in (first_name, second_name)]
    return Texts(texts, score=read_number(row[score_name], score_name), symmetric=True)


def _read_classified_text(row: Fields, text_name: str, class_name: str) -> Texts:
    text = _read_one_text(row[text_name], text_name)
    return Texts([text], category=_read_category(row[class_name], class_name), symmetric=True)


def _read_graded(row: Fields, query_name: str, documents_name: str, labels_name: str) -> Texts:
    documents = _read_text_list(row[documents_name], documents_name)
    labels = as_list(read_cell(row[labels_name]))
    if not documents or len(labels) != len(documents):
        raise RowError(
            f"field '{labels_name}' has {len(labels)} values for {len(documents)} documents. Give one for each."
        )
    grades = tuple(read_number(label, labels_name) for label in labels)
    return Texts([_read_one_text(row[query_name], query_name), *documents], labels=grades)


_LAYOUTS: dict[str, Callable[..., Texts]] = {
    "query/positive": _read_retrieval,
    "anchor/positive": _read_retrieval,
    "query/pos": _read_retrieval,
    "messages/positive_messages": _read_retrieval,
    "sentence1/sentence2/score": _read_scored_pair,
    "sentence1/sentence2/label": _read_scored_pair,
    "text/label": _read_classified_text,
    "text/category": _read_classified_text,
}
_GRADED = ["documents/labels", "documents/scores", "docs/labels", "document/label", "document/score", "passage/label"]
_LAST_RESORTS = ("text/label", "text/category")
_NEGATIVES = ("negatives", "negative", "neg", "negative_messages")
register_built_in("embedding", _LAYOUTS, _LAST_RESORTS, _NEGATIVES)
register_built_in("reranker", _LAYOUTS | {f"query/{name}": _read_graded for name in _GRADED}, _LAST_RESORTS, _NEGATIVES)
