"""Joins BEIR's queries, corpus and judgments into rows. Only the judged texts are held in memory."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

from framework.core import DataError
from framework.data.layouts.documents import BODY_FIELDS, TITLE
from framework.data.layouts.values import RowError, first_filled, is_filled, read_number, read_text
from framework.data.readers.bounds import within_limits
from framework.data.readers.files import read_file
from framework.data.readers.row import DataFile, FieldNames, Row

# The one field of each kind of row that is made here. No data set's own field has such a name.
MATCHES = "beir:matches"
GRADES = "beir:grades"
SEARCH = "beir:search"
DOCUMENT = "beir:document"

_ID_FIELDS = "_id", "id", "docid"
_TEXT_FIELDS = *BODY_FIELDS, "query"
_TEXT_NAMES = FieldNames((*_ID_FIELDS, TITLE, *_TEXT_FIELDS))
_QRELS_FIELDS = "query_id", "corpus_id", "score"
_QRELS_NAMES = FieldNames(_QRELS_FIELDS, {name: position for position, name in enumerate(_QRELS_FIELDS)})

ReadFile = Callable[[FieldNames], Iterator[Row]]
Text = dict[str, Any]
"""A query or a document, with its "title" and its "text"."""


@dataclass(frozen=True)
class _Judgment:
    place: str
    grade: float


@dataclass(frozen=True)
class BeirSplit:
    """One split of a folder in BEIR's form. Each attribute reads one of its three files."""

    corpus: ReadFile
    queries: ReadFile
    qrels: ReadFile

    @classmethod
    def of(cls, files: Iterable[DataFile]) -> Self:
        """Return the split that has these three files, in the order of the attributes."""
        return cls(*(partial(read_file, file) for file in files))

    def rows(self, is_training: bool, names: FieldNames) -> Iterator[Row]:
        """Yield the judged queries in the form that the parser with these `names` reads.

        A reranker gets each query with all its graded documents. An embedder is trained on each relevant pair, among
        which the query's other documents are dealt out as negatives. It is validated on each query once.
        """
        if MATCHES not in names.expected and GRADES not in names.expected:
            raise DataError("a folder in BEIR's form has rows for embedding-trainer and reranker-trainer only.")
        judged = self._judgments
        queries = _texts_by_id(self.queries, judged)
        documents = _texts_by_id(self.corpus, {key for judgments in judged.values() for key in judgments})
        for query_id, judgments in judged.items():
            place = next(iter(judgments.values())).place
            if query_id not in queries:
                yield Row(place, None, f"no query has the id {query_id!r}. Add it, or remove its judgments.")
                continue
            for key, judgment in judgments.items():
                if key not in documents:
                    yield Row(judgment.place, None, f"no document has the id {key!r}. Add it, or remove this line.")
            grades = {key: judgment.grade for key, judgment in judgments.items()}
            usable = [key for key in grades if key in documents and _has_text(documents[key])]
            if not any(key in documents for key in grades):
                continue
            row: dict[str, Any] = {"query": queries[query_id]}
            relevant = [key for key in usable if grades[key] > 0]
            if GRADES in names.expected:
                labels = [grades[key] for key in usable]
                yield Row(place, {GRADES: row | {"documents": [documents[key] for key in usable], "labels": labels}})
            elif not relevant:
                yield Row(place, {MATCHES: row | {"documents": []}})
            elif is_training:
                negatives = [documents[key] for key in usable if not grades[key]]
                for index, key in enumerate(relevant):
                    dealt = [documents[key], *negatives[index :: len(relevant)]]
                    yield Row(judgments[key].place, {MATCHES: row | {"documents": dealt}})
            else:
                best = max(relevant, key=grades.__getitem__)
                search = {"id": query_id, "grades": {key: grade for key, grade in grades.items() if grade}}
                yield Row(place, {MATCHES: row | {"documents": [documents[best]], SEARCH: search}})

    def corpus_rows(self, names: FieldNames) -> Iterator[Row]:
        """Yield each document of the corpus as a row of its own."""
        seen = set()
        judged = {key for judgments in self._judgments.values() for key in judgments}
        for place, key, text in _texts(self.corpus):
            if key not in seen:  # A relevant document that is listed twice must not be found twice.
                yield Row(place, {DOCUMENT: {"id": key, "document": text}})
            if key in judged:
                seen.add(key)

    @cached_property
    def _judgments(self) -> dict[str, dict[str, _Judgment]]:
        """The judgments by query and document. As in trec_eval, a score below 0 counts as 0."""
        judged: dict[str, dict[str, _Judgment]] = {}
        for row, fields in _records(self.qrels, _QRELS_NAMES):
            try:
                if "3" in fields or not all(is_filled(fields.get(name)) for name in _QRELS_FIELDS):
                    raise RowError("it should have the three columns query-id, corpus-id and score.")
                query, document = (_id_of(fields, name) for name in _QRELS_FIELDS[:2])
                judgment = _Judgment(row.place, max(0.0, read_number(fields["score"], "score")))
                if judged.setdefault(query, {}).setdefault(document, judgment).grade != judgment.grade:
                    raise RowError("an earlier line gives this query and document another score. Keep one.")
            except RowError as error:
                raise DataError(f"{row.place}: {error}") from None
        return judged


def _records(read: ReadFile, names: FieldNames) -> Iterator[tuple[Row, dict[str, Any]]]:
    """Yield each row with its fields. None can be skipped, since it is not known which queries it bears on."""
    for row, _ in within_limits(read(names)):
        if row.problem or not isinstance(row.fields, Mapping):
            raise DataError(f"{row.place}: {row.problem or 'it should be an object with named fields.'}")
        yield row, names.renamed(row.fields)


def _id_of(fields: Mapping[str, object], name: str) -> str:
    return read_text(fields[name], name).strip()


def _texts(read: ReadFile) -> Iterator[tuple[str, str, Text]]:
    """Yield the place, the id and the text of each query or document."""
    for row, fields in _records(read, _TEXT_NAMES):
        try:
            id_name = first_filled(fields, _ID_FIELDS)
            if id_name is None or fields.keys().isdisjoint(_TEXT_FIELDS):
                raise RowError("it should have an '_id' and a 'text'. Add or rename them.")
            parts = {TITLE: first_filled(fields, [TITLE]), "text": first_filled(fields, _TEXT_FIELDS)}
            text = {part: read_text(fields[name], name) if name else "" for part, name in parts.items()}
            yield row.place, _id_of(fields, id_name), text
        except RowError as error:
            raise DataError(f"{row.place}: {error}") from None


def _texts_by_id(read: ReadFile, wanted: Collection[str]) -> dict[str, Text]:
    texts: dict[str, Text] = {}
    for place, key, text in _texts(read):
        if key in wanted and texts.setdefault(key, text) != text:
            raise DataError(f"{place}: an earlier row has the id {key!r} too, with another text. Keep one.")
    return texts


def _has_text(text: Text) -> bool:
    return any(part.strip() for part in text.values())
