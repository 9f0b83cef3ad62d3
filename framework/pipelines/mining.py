"""Mines hard negatives: for each query, the nearest documents of a corpus that are not known to answer it.

Texts wait in a temporary database and vectors in a temporary file, so memory does not grow with the corpus.
"""

import itertools
import json
import re
import sqlite3
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from framework.core.errors import DataError, bullets
from framework.core.progress import ProgressBar
from framework.data import Row, RowError, RowParser, Texts, read_rows, read_text
from framework.data.layouts.accounting import accounting
from framework.data.layouts.values import check_unicode, first_filled
from framework.data.readers.row import FieldNames
from framework.pipelines.embedding import SentenceEmbeddingPipeline

TEXTS_AT_ONCE, VECTORS_AT_ONCE = 512, 16384
Columns = Mapping[str, str | int] | None
_CORPUS_FIELDS = "text", "document", "passage", "content", "contents"
_OTHER_CORPUS_FIELDS = "id", "_id", "docid", "title", "url"  # They only help to find a header.
_TABLES = """
    CREATE TABLE documents (id INTEGER PRIMARY KEY, key TEXT UNIQUE, text TEXT);
    CREATE TABLE known (owner TEXT, document INTEGER, PRIMARY KEY (owner, document)) WITHOUT ROWID;
    CREATE TABLE members (owner TEXT, key TEXT);
    CREATE TABLE rows (line TEXT);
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
    """Texts that differ only in case, spacing and Unicode's forms count as one."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


class Miner:
    """Reads and checks all rows when it is built, before any model is needed. Close it to free its files.

    Args:
        rows: A file of rows to embed: queries with positives, or texts with classes.
        corpus: A file of further documents, if any. The rows' own positives and negatives are always candidates.
        columns: As `dataset.columns`.
        corpus_columns: The same for the corpus.
    """

    def __init__(
        self, rows: Path, corpus: Path | None = None, columns: Columns = None, corpus_columns: Columns = None
    ) -> None:
        self.db = sqlite3.connect("")  # SQLite takes an empty name to mean a temporary file.
        self.db.executescript(_TABLES)
        parser = RowParser("embedding", columns)
        _read_all(read_rows(rows, "", parser.names), lambda fields: self._add_row(parser, fields), "--columns")
        if corpus is not None:
            expected = (*_CORPUS_FIELDS, *_OTHER_CORPUS_FIELDS)
            names = FieldNames(expected, corpus_columns or {}, _OTHER_CORPUS_FIELDS, prefers_prose=True)
            documents = read_rows(corpus, "", names)
            _read_all(documents, lambda fields: self._add_document(_corpus_text(fields, names)), "--corpus-columns")
        self.db.execute("INSERT OR IGNORE INTO known SELECT owner, id - 1 FROM members JOIN documents USING (key)")
        self.row_count, self.corpus_size = (self._one(f"SELECT count(*) FROM {name}") for name in ("rows", "documents"))
        if not self.row_count:
            raise DataError(f"{rows} has no rows. Add some.")

    def close(self) -> None:
        self.db.close()

    def mine(self, pipe: SentenceEmbeddingPipeline, how: Mining, output: IO[str]) -> Counter[str]:
        """Write each row with its negatives as a line of JSON. Return how many are `short` of them, or `alone`."""
        counts = Counter[str]()
        with tempfile.TemporaryFile() as file:
            with ProgressBar("corpus", self.corpus_size) as bar:
                for texts in self._chunks("SELECT text FROM documents ORDER BY id"):
                    file.write(pipe.unit_vectors(texts, are_queries=False).numpy().tobytes())
                    bar.advance(len(texts))
            file.flush()
            vectors = np.memmap(file, np.float32, "r").reshape(self.corpus_size, -1)
            random = np.random.RandomState(how.seed)
            with ProgressBar("mine", self.row_count) as bar:
                for lines in self._chunks("SELECT line FROM rows ORDER BY rowid"):
                    rows = [self._with_positive(json.loads(line), counts) for line in lines]
                    queries = pipe.unit_vectors([row["query"] for row in rows], are_queries=True)
                    for row, query, scores, ids in zip(
                        rows, queries, *self._search(rows, queries, vectors, how), strict=True
                    ):
                        allowed = scores > -torch.inf
                        if how.margin is not None:
                            positives = vectors[[self._id(text) for text in row["positive"]]]
                            allowed &= scores <= float((positives @ query.numpy()).min()) - how.margin
                        ranked = ids[how.range_min :][allowed[how.range_min :]].tolist()
                        chosen = (random.permutation(ranked).tolist() if how.sampling == "random" else ranked)[
                            : how.negatives
                        ]
                        row["negatives"] += [
                            self._one("SELECT text FROM documents WHERE id = ?", one + 1) for one in chosen
                        ]
                        row["positive"] = row["positive"] if len(row["positive"]) > 1 else row["positive"][0]
                        counts["short"] += len(chosen) < how.negatives
                        output.write(json.dumps(row, ensure_ascii=False) + "\n")
                    bar.advance(len(rows))
        return counts

    def _add_row(self, parser: RowParser, fields: Any) -> None:
        with accounting() as account:
            texts = parser.parse(fields).answers
        assert isinstance(texts, Texts)
        if texts.score not in (None, 1):
            raise RowError("it has a score, and only a true positive can be mined for. Remove the row or its score.")
        query, *documents = texts.texts
        positives = [*documents[:1], *texts.more_positives]
        check_unicode(query + (texts.category or ""))
        for text in documents[1:]:
            self._add_document(text)
        owners = [f"query {_key(query)}", *([] if texts.category is None else [f"class {_key(texts.category)}"])]
        self.db.executemany("INSERT INTO members VALUES (?, ?)", itertools.product(owners[1:], [_key(query)]))
        known = itertools.product(owners, map(self._add_document, positives or [query]))
        self.db.executemany("INSERT OR IGNORE INTO known VALUES (?, ?)", known)
        row = {name: fields[name] for name in account.unused if name in fields}
        row |= {"query": query, "positive": positives, "negatives": documents[1:]}
        row |= {} if texts.category is None else {"category": texts.category}
        self.db.execute("INSERT INTO rows VALUES (?)", [json.dumps(row, default=str)])

    def _add_document(self, text: str) -> int:
        check_unicode(text)
        self.db.execute("INSERT OR IGNORE INTO documents (key, text) VALUES (?, ?)", (_key(text), text))
        return self._id(text)

    def _with_positive(self, row: dict[str, Any], counts: Counter[str]) -> dict[str, Any]:
        """A text that has only a class gets the next text of that class."""
        if not row["positive"]:
            own = self._id(row["query"])
            later = "SELECT min(document) FROM known WHERE owner = ? AND document > ?"
            found = (self._one(later, f"class {_key(row['category'])}", after) for after in (own, -1))
            classmate = next(one for one in found if one is not None)
            counts["alone"] += classmate == own
            row["positive"] = [self._one("SELECT text FROM documents WHERE id = ?", classmate + 1)]
        return row

    def _search(
        self, rows: Sequence[Mapping[str, Any]], queries: torch.Tensor, vectors: np.ndarray, how: Mining
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the cosines and the ids of each query's nearest candidates. A place that stays empty has -inf."""
        scores, ids = queries.new_empty(len(rows), 0), torch.empty(len(rows), 0, dtype=torch.int64)
        own = [[one for one in map(self._id, [row["query"], *row["negatives"]]) if one is not None] for row in rows]
        for start in range(0, len(vectors), VECTORS_AT_ONCE):
            cosines = queries @ torch.tensor(vectors[start : start + VECTORS_AT_ONCE]).T
            stop = start + cosines.shape[1]
            for index, row in enumerate(rows):
                owners = f"query {_key(row['query'])}", f"class {_key(str(row.get('category', '')))}"
                query = "SELECT document FROM known WHERE owner IN (?, ?) AND document >= ? AND document < ?"
                known = [one for (one,) in self.db.execute(query, (*owners, start, stop))]
                cosines[index, [one - start for one in (*known, *own[index]) if start <= one < stop]] = -torch.inf
            scores, best = torch.cat([scores, cosines], 1).topk(min(how.range_max, stop))
            ids = torch.cat([ids, torch.arange(start, stop).expand_as(cosines)], 1).gather(1, best)
        return scores, ids

    def _id(self, text: str) -> Any:
        """Return the index of a document's vector, or None if the corpus lacks it."""
        return self._one("SELECT max(id) - 1 FROM documents WHERE key = ?", _key(text))

    def _one(self, query: str, *values: Any) -> Any:
        return self.db.execute(query, values).fetchone()[0]

    def _chunks(self, query: str) -> Iterator[list[str]]:
        with closing(self.db.execute(query)) as cursor:
            while found := cursor.fetchmany(TEXTS_AT_ONCE):
                yield [value for (value,) in found]


def _corpus_text(fields: Any, names: FieldNames) -> str:
    fields = names.renamed(fields) if isinstance(fields, Mapping) else {"text": fields}
    if (name := first_filled(fields, _CORPUS_FIELDS)) is None or not (text := read_text(fields[name], name)).strip():
        raise RowError(f"it has no text in {' or '.join(_CORPUS_FIELDS)}. Add one or remove the row.")
    return text


def _read_all(rows: Iterable[Row], add: Any, option: str) -> None:
    """Pass each row's fields to `add`. Advice about columns names `option`, since there is no config."""
    problems = []
    try:
        for row in rows:
            try:
                if row.problem:
                    raise RowError(row.problem)
                add(row.fields)
            except RowError as error:
                problems.append(f"{row.place}: {error}")
        _refuse(problems)
    except DataError as error:
        advice = re.sub(r"dataset\.columns=(\{.*?\}|\[.*?\])", rf"{option} '\1'", str(error))
        raise DataError(advice.replace("dataset.columns", option)) from None


def _refuse(problems: Sequence[str]) -> None:
    if problems:
        raise DataError(f"{len(problems):,} rows cannot be used:\n{bullets(problems)}")
