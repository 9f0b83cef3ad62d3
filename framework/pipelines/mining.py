"""Mines hard negatives: for each query, the nearest documents of a corpus that are not known to answer it.

Texts wait in a temporary database and vectors in a temporary file, so memory does not grow with the corpus.
"""

import itertools
import json
import sqlite3
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from framework.core import DataError, TrainingError, bullets
from framework.core.files import writing
from framework.core.progress import ProgressBar
from framework.data import Row, RowError, RowParser, Texts, read_rows
from framework.data.layouts.accounting import accounting
from framework.data.layouts.documents import (
    BODY_FIELDS,
    TITLE,
    JoinedText,
    document_in,
    read_document,
    split_instruction,
)
from framework.data.layouts.values import MaskedRow, check_unicode, first_filled
from framework.data.readers.beir import DOCUMENT, MATCHES, BeirSplit
from framework.data.readers.row import FLAG_COLUMNS, DataFile, FieldNames
from framework.pipelines.embedding import SentenceEmbeddingPipeline

TEXTS_AT_ONCE = 512
VECTORS_AT_ONCE = 16384
_CORPUS_COLUMNS_OPTION = FLAG_COLUMNS._replace(name="--corpus-columns")
_AS_MESSAGES = "\0messages"  # The key under which a waiting row has its query with an instruction.
Columns = Mapping[str, str | int] | None
_VAGUE_CORPUS_FIELDS = "id", "_id", "docid", "url", TITLE, "body"  # One of them alone does not make a line a header.
# A document's `id` is one more than the index of its vector. An `owner` is a query or a class, and `known` holds the
# indices of the documents that answer it. `members` lists the queries of each class, which may be documents too.
# `bodies` has the text without its title of each document that has one, since a row may give it either way.
_TABLES = """
    CREATE TABLE documents (id INTEGER PRIMARY KEY, key TEXT UNIQUE, text TEXT);
    CREATE TABLE known (owner TEXT, document INTEGER, PRIMARY KEY (owner, document)) WITHOUT ROWID;
    CREATE TABLE members (owner TEXT, key TEXT);
    CREATE TABLE bodies (key TEXT, document INTEGER, PRIMARY KEY (key, document)) WITHOUT ROWID;
    CREATE INDEX bodies_of_documents ON bodies (document);
    CREATE TABLE rows (line TEXT);
"""
# A text that answers an owner does so under any title, and without one.
_KNOW_OTHER_FORMS = """
    INSERT OR IGNORE INTO known SELECT owner, id - 1 FROM members JOIN documents USING (key);
    INSERT OR IGNORE INTO known SELECT owner, id - 1 FROM known JOIN bodies USING (document) JOIN documents USING (key);
    INSERT OR IGNORE INTO known
        SELECT owner, bodies.document FROM known JOIN documents ON id = known.document + 1 JOIN bodies USING (key);
    INSERT OR IGNORE INTO known
        SELECT owner, other.document FROM known JOIN bodies USING (document) JOIN bodies AS other USING (key);
"""


@dataclass(frozen=True)
class Mining:
    """What to mine. Each field is the argument of that name of `espalier mine`, whose help describes it."""

    negatives: int = 5
    range_min: int = 0
    range_max: int = 50
    margin: float | None = None
    sampling: str = "top"
    seed: int = 42


def _key(text: str) -> str:
    """Return the form in which texts are compared. It ignores case, spacing and Unicode's equivalent spellings."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@contextmanager
def _temporary_files() -> Iterator[None]:
    """Report a failure of the files that hold the texts and the vectors."""
    folder = Path(tempfile.gettempdir())
    fix = "Free some space for temporary files, or set TMPDIR to a folder that has some."
    try:
        with writing(folder, fix):
            yield
    except sqlite3.OperationalError as error:
        raise TrainingError(f"cannot write the temporary database of texts ({error}). {fix}") from None


class Miner:
    """Finds hard negatives for the rows of a file.

    It reads and checks all rows when it is built, before any model is needed. Close it to free its files.

    Args:
        rows: A file of rows to embed: queries with positives, or texts with classes. A split in BEIR's form brings
            its corpus along.
        corpus: A file of further documents, if any. The rows' own positives and negatives are always candidates.
        columns: Maps a field to the name, or the column number from 0, that it has in `rows`.
        corpus_columns: The same for the corpus.

    Attributes:
        short_rows: How many of the rows that have been mined got too few negatives.
        lone_texts: How many of them are the only text of their class, and so are their own positive.
        unmatched_queries: How many queries of a split in BEIR's form have no positive, and are left out.
    """

    @_temporary_files()
    def __init__(
        self,
        rows: DataFile | BeirSplit,
        corpus: DataFile | None = None,
        columns: Columns = None,
        corpus_columns: Columns = None,
    ) -> None:
        self.short_rows = 0
        self.lone_texts = 0
        self.unmatched_queries = 0
        self.db = sqlite3.connect("")  # SQLite takes an empty name to mean a temporary file.
        self.db.executescript(_TABLES)
        # Fields that are not read are passed on, and training accounts for them.
        parser = RowParser("embedding", columns, columns_setting=FLAG_COLUMNS).under(is_strict=False, ignored=())
        if isinstance(rows, BeirSplit):
            _read_all(rows.rows(True, parser.names), lambda fields: self._add_row(parser, fields))
            _read_all(rows.corpus_rows(parser.names), self._add_from_beir)
        else:
            _read_all(_rows_with_columns(rows, parser.names), lambda fields: self._add_row(parser, fields))
        if corpus is not None:
            names = FieldNames(
                (*BODY_FIELDS, *_VAGUE_CORPUS_FIELDS),
                corpus_columns or {},
                vague=_VAGUE_CORPUS_FIELDS,
                prefers_prose=True,
                setting=_CORPUS_COLUMNS_OPTION,
            )
            _read_all(_rows_with_columns(corpus, names), lambda fields: self._add_document(_corpus_text(fields, names)))
        self.db.executescript(_KNOW_OTHER_FORMS)
        self.row_count = self._one("SELECT count(*) FROM rows")
        self.corpus_size = self._one("SELECT count(*) FROM documents")
        if not self.row_count:
            raise DataError("--input has no rows. Add some.")

    def close(self) -> None:
        self.db.close()

    def mine(self, pipe: SentenceEmbeddingPipeline, how: Mining) -> Iterator[str]:
        """Yield each row, with its negatives added, as a line of JSON."""
        with _temporary_files(), tempfile.TemporaryFile() as file:
            with ProgressBar("corpus", self.corpus_size) as bar:
                for texts in self._chunks("SELECT text FROM documents ORDER BY id"):
                    file.write(pipe.unit_vectors(texts, are_queries=False).numpy().tobytes())
                    bar.advance(len(texts))
            file.flush()
            vectors = np.memmap(file, np.float32, "r").reshape(self.corpus_size, -1)
            random = np.random.RandomState(how.seed)
            with ProgressBar("mine", self.row_count) as bar:
                for lines in self._chunks("SELECT line FROM rows ORDER BY rowid"):
                    rows = [self._with_positive(json.loads(line)) for line in lines]
                    queries = pipe.unit_vectors([row["query"] for row in rows], are_queries=True)
                    all_scores, all_ids = self._search(rows, queries, vectors, how)
                    for row, query, scores, ids in zip(rows, queries, all_scores, all_ids, strict=True):
                        allowed = scores > -torch.inf
                        if how.margin is not None:
                            positives = vectors[[self._index(text) for text in row["positive"]]]
                            allowed &= scores <= float((positives @ query.numpy()).min()) - how.margin
                        ranked = ids[how.range_min :][allowed[how.range_min :]].tolist()
                        if how.sampling == "random":
                            ranked = random.permutation(ranked).tolist()
                        self.short_rows += len(ranked) < how.negatives
                        yield self._line(row, ranked[: how.negatives])
                    bar.advance(len(rows))

    def _line(self, row: dict[str, Any], negatives: Sequence[int]) -> str:
        row["negatives"] += map(self._text, negatives)
        row["query"] = row.pop(_AS_MESSAGES, row["query"])
        if len(row["positive"]) == 1:
            row["positive"] = row["positive"][0]
        # A lone surrogate in a field that is only passed on is written as the escape that it was read from.
        return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"

    def _add_row(self, parser: RowParser, fields: object) -> None:
        try:
            with accounting() as account:
                texts = parser.parse(fields).answers
        except MaskedRow:
            if not isinstance(fields, Mapping) or MATCHES not in fields:
                raise
            self.unmatched_queries += 1
            return
        assert isinstance(texts, Texts)
        assert isinstance(fields, Mapping)
        if texts.score not in (None, 1):
            raise RowError("it has a score, and only a true positive can be mined for. Remove the row or its score.")
        query, *documents = texts.texts
        positives = [*documents[:1], *texts.more_positives]
        check_unicode(query + (texts.category or ""))
        for text in documents[1:]:
            self._add_document(text)
        row = {key.path: fields[key.path] for key in account.unused if key.path in fields}
        row |= {"query": query, "positive": positives, "negatives": documents[1:]}
        instruction, bare_query = split_instruction(query)
        if instruction:  # A reranker puts the two in different places.
            row[_AS_MESSAGES] = [{"role": "system", "content": instruction}, {"role": "user", "content": bare_query}]
        owners = [f"query {_key(query)}"]
        if texts.category is not None:
            row |= {"category": texts.category, "match_class": texts.category}
            owners.append(f"class {_key(texts.category)}")
            self.db.execute("INSERT INTO members VALUES (?, ?)", (owners[-1], _key(query)))
        known = itertools.product(owners, map(self._add_document, positives or [query]))
        self.db.executemany("INSERT OR IGNORE INTO known VALUES (?, ?)", known)
        self.db.execute("INSERT INTO rows VALUES (?)", [json.dumps(row, default=str)])

    def _add_document(self, text: str) -> int:
        check_unicode(text)
        self.db.execute("INSERT OR IGNORE INTO documents (key, text) VALUES (?, ?)", (_key(text), str(text)))
        index = self._index(text)
        if isinstance(text, JoinedText) and text.body.strip():
            title = text.removesuffix(text.body.rstrip()).strip()
            forms = [text.body, *(f"{title}{mark} {text.body}" for mark in (".", ":", " -"))]
            self.db.executemany("INSERT OR IGNORE INTO bodies VALUES (?, ?)", [(_key(form), index) for form in forms])
        return index

    def _add_from_beir(self, fields: object) -> None:
        assert isinstance(fields, Mapping)
        text = read_document(fields[DOCUMENT]["document"], "document")
        if text.strip():
            self._add_document(text)

    def _with_positive(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row with a positive. A text that has only a class gets the next text of that class."""
        if not row["positive"]:
            own = self._index(row["query"])
            next_after = "SELECT min(document) FROM known WHERE owner = ? AND document > ?"
            owner = f"class {_key(row['match_class'])}"
            classmate = self._one(next_after, owner, own)
            if classmate is None:  # The last text of a class gets the first.
                classmate = self._one(next_after, owner, -1)
            self.lone_texts += classmate == own
            row["positive"] = [self._text(classmate)]
        return row

    def _search(
        self, rows: Sequence[Mapping[str, Any]], queries: torch.Tensor, vectors: np.ndarray, how: Mining
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the cosines and the indices of each query's nearest candidates, both of shape [rows, candidates].

        A document that is known to answer the query, or that its row holds already, has the cosine -inf.
        """
        scores = queries.new_empty(len(rows), 0)
        ids = torch.empty(len(rows), 0, dtype=torch.int64)
        own = [{one for text in (row["query"], *row["negatives"]) for one in self._forms_of(text)} for row in rows]
        rows_of_owners = defaultdict(list)
        for index, row in enumerate(rows):
            rows_of_owners[f"query {_key(row['query'])}"].append(index)
            rows_of_owners[f"class {_key(str(row.get('match_class', '')))}"].append(index)
        for start in range(0, len(vectors), VECTORS_AT_ONCE):
            cosines = queries @ torch.tensor(vectors[start : start + VECTORS_AT_ONCE]).T
            stop = start + cosines.shape[1]
            view = cosines.numpy()
            # A class may hold half the corpus, so its documents are looked up once for all its rows.
            for owner, indices in rows_of_owners.items():
                if (penalty := self._penalty(owner, start, stop)) is not None:
                    for index in indices:
                        view[index] += penalty
            for index, documents in enumerate(own):
                view[index, [one - start for one in documents if start <= one < stop]] = -np.inf
            nearest = cosines.topk(min(how.range_max, stop - start))
            scores, best = torch.cat([scores, nearest.values], 1).topk(min(how.range_max, stop))
            ids = torch.cat([ids, nearest.indices + start], 1).gather(1, best)
        return scores, ids

    def _penalty(self, owner: str, start: int, stop: int) -> np.ndarray | None:
        """Return -inf for each document of this range that answers `owner`, and 0 for the others. None if none does."""
        query = "SELECT group_concat(document) FROM known WHERE owner = ? AND document >= ? AND document < ?"
        if (known := self._one(query, owner, start, stop)) is None:
            return None
        penalty = np.zeros(stop - start, np.float32)
        penalty[np.fromstring(known, np.int64, sep=",") - start] = -np.inf
        return penalty

    def _index(self, text: str) -> Any:
        """Return the index of a document's vector, or None if the corpus lacks it."""
        return self._one("SELECT max(id) - 1 FROM documents WHERE key = ?", _key(text))

    def _forms_of(self, text: str) -> list[int]:
        """Return the indices of the documents that are this text, with or without a title."""
        query = "SELECT id - 1 FROM documents WHERE key = ?1 UNION SELECT document FROM bodies WHERE key = ?1"
        return [index for (index,) in self.db.execute(query, [_key(text)])]

    def _text(self, index: int) -> str:
        return self._one("SELECT text FROM documents WHERE id = ?", index + 1)

    def _one(self, query: str, *values: object) -> Any:
        return self.db.execute(query, values).fetchone()[0]

    def _chunks(self, query: str) -> Iterator[list[str]]:
        with closing(self.db.execute(query)) as cursor:
            while found := cursor.fetchmany(TEXTS_AT_ONCE):
                yield [value for (value,) in found]


def _corpus_text(record: object, names: FieldNames) -> str:
    fields = names.renamed(record) if isinstance(record, Mapping) else {"text": record}
    name = first_filled(fields, BODY_FIELDS) or next((name for name in BODY_FIELDS if name in fields), None)
    text = "" if name is None else read_document(document_in(fields, name) or "", name)
    if not text.strip():
        raise RowError(f"it has no text in {' or '.join(BODY_FIELDS)}. Add one or remove the row.")
    return text


def _rows_with_columns(file: DataFile, names: FieldNames) -> Iterator[Row]:
    """Yield the file's rows, and then refuse a column that `names` maps and that none of them has."""
    unseen = list(names.columns)
    for row in read_rows(file, "", names):
        if unseen and isinstance(row.fields, Mapping):
            unseen = [name for name in unseen if not names.is_in_row(name, row.fields)]
        yield row
    if unseen:
        column = names.columns[unseen[0]]
        raise DataError(f"{names.setting.name}: no row of {file} has a field '{column}'. Check its spelling.")


def _read_all(rows: Iterable[Row], add: Callable[[object], object]) -> None:
    """Pass each row's fields to `add`, and then raise one `DataError` for all the rows that were refused."""
    problems = []
    for row in rows:
        try:
            if row.problem:
                raise RowError(row.problem)
            add(row.fields)
        except RowError as error:
            problems.append(f"{row.place}: {error}")
    if problems:
        raise DataError(f"{len(problems):,} rows cannot be used:\n{bullets(problems)}")
