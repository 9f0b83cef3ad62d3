"""The built-in layouts of rows to embed or to rerank. The table at the end lists them."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from framework.data.layouts.dialogue import Texts
from framework.data.layouts.documents import (
    TITLE,
    JoinedText,
    document_in,
    read_document,
    read_documents,
    read_filled_document,
    split_instruction,
)
from framework.data.layouts.parser import Fields, register_built_in
from framework.data.layouts.rules import present_rules
from framework.data.layouts.values import (
    MaskedRow,
    RowError,
    as_list,
    is_filled,
    peek,
    read_cell,
    read_number,
    read_text,
)
from framework.data.readers.beir import DOCUMENT, GRADES, MATCHES, SEARCH
from framework.data.readers.row import normalize_name

_NEGATIVE_FIELD = re.compile(r"(hard_)?(negatives?|neg)(_?\d+)?|negative_messages")
_NEGATIVE_OBJECTS = re.compile(r"(hard_)?negative_(passages|ctxs)")


def _holds_negatives(name: str, positive_name: str) -> bool:
    if positive_name == "response" and name == "rejected_response":
        return True
    is_listed = present_rules().reads_native_forms and _NEGATIVE_OBJECTS.fullmatch(normalize_name(name))
    return bool(is_listed or _NEGATIVE_FIELD.fullmatch(normalize_name(name)))


def _read_query(row: Fields, name: str) -> str:
    """Read a query. As in ms-swift, the row's `system` is its instruction unless its messages begin with one."""
    query = read_filled_document(row[name], name)
    if is_filled(peek(row, "system")) and present_rules().reads_native_forms and not split_instruction(query)[0]:
        return JoinedText(query, instruction=read_text(row["system"], "system"))
    return query


def _read_category(value: object, name: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return read_filled_document(value, name).strip()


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
    positives = read_documents(row[positive_name], positive_name)
    if not positives:
        raise RowError(f"field '{positive_name}' holds 0 texts. Add a positive or remove the row.")
    negatives = []
    for name in row:
        if _holds_negatives(name, positive_name):
            negatives += read_documents(row[name], name)
    query = _read_query(row, query_name)
    if TITLE in row and not negatives:  # Beside several documents, nothing says whose title it is.
        positives = read_documents(document_in(row, positive_name, query), positive_name)
    score, category = _read_score_and_category(row)
    return Texts([query, positives[0], *negatives], score, category, more_positives=tuple(positives[1:]))


def _read_scored_pair(row: Fields, first_name: str, second_name: str, score_name: str) -> Texts:
    texts = [read_filled_document(row[name], name) for name in (first_name, second_name)]
    return Texts(texts, score=read_number(row[score_name], score_name), symmetric=True)


def _read_classified_text(row: Fields, text_name: str, class_name: str) -> Texts:
    text = read_filled_document(document_in(row, text_name), text_name)
    return Texts([text], category=_read_category(row[class_name], class_name), symmetric=True)


def _read_graded(row: Fields, query_name: str, documents_name: str, labels_name: str) -> Texts:
    query = _read_query(row, query_name)
    documents = read_documents(document_in(row, documents_name, query), documents_name)
    labels = as_list(read_cell(row[labels_name]))
    if not documents or len(labels) != len(documents):
        raise RowError(
            f"field '{labels_name}' has {len(labels)} values for {len(documents)} documents. Give one for each."
        )
    grades = tuple(read_number(label, labels_name) for label in labels)
    return Texts([query, *documents], labels=grades)


def _read_beir_query(row: Fields, name: str) -> Texts:
    joined = row[name]
    if not joined["documents"]:
        raise MaskedRow("no document with a text is judged relevant to its query.")
    texts = [read_filled_document(joined["query"], "query"), *read_documents(joined["documents"], "documents")]
    return Texts(texts, labels=tuple(joined["labels"]) if name == GRADES else None, search=joined.get(SEARCH))


def _read_beir_document(row: Fields, name: str) -> Texts:
    text = read_document(row[name]["document"], "document")
    if not text.strip():
        raise MaskedRow("the document is empty, so no search could find it.")
    return Texts([text], document_id=row[name]["id"])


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
# Tevatron's and DPR's lists of objects, and the names that ms-swift used before it had messages.
_OTHER_TOOLS = dict.fromkeys(("query/positive_passages", "question/positive_ctxs", "query/response"), _read_retrieval)


def _register(
    group: str, readers: Mapping[str, Callable[..., Texts]], of_beir: Mapping[str, Callable[..., Texts]]
) -> None:
    conditions = dict.fromkeys(_OTHER_TOOLS, lambda row: present_rules().reads_native_forms)
    optional = (*_NEGATIVES, TITLE, "system", "rejected_response")
    register_built_in(group, readers, _LAST_RESORTS, optional, {**_OTHER_TOOLS, **of_beir}, conditions)


_register("embedding", _LAYOUTS, {MATCHES: _read_beir_query, DOCUMENT: _read_beir_document})
_register("reranker", _LAYOUTS | {f"query/{name}": _read_graded for name in _GRADED}, {GRADES: _read_beir_query})
