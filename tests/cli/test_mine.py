"""`espalier mine` against a search of the whole corpus with sentence-transformers."""

import errno
import json
import re
import sqlite3
from pathlib import Path

import openpyxl
import pytest

from framework.core import DataError
from framework.data import RowParser, read_rows
from framework.data.readers.row import DataFile
from framework.pipelines import mining
from tests.support import sentences
from tests.support.rows import CASES
from tests.support.runs import write_jsonl

TEXTS = list(dict.fromkeys(sentences.texts(90)))[:60]


@pytest.fixture
def mine(espalier, encoder, monkeypatch):
    monkeypatch.setattr(mining, "TEXTS_AT_ONCE", 4)
    monkeypatch.setattr(mining, "VECTORS_AT_ONCE", 7)

    def run(rows, *arguments):
        status, _, err = espalier(
            "mine", encoder(), "--input", write_jsonl("in.jsonl", rows), "--output", "out.jsonl", *arguments
        )
        assert status == 0, err
        return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]

    return run


@pytest.mark.parametrize("margin", [None, 0.001])
def test_the_negatives_are_the_nearest_that_are_not_known(margin, mine, encoder):
    rows = [{"query": TEXTS[at % 6], "positive": TEXTS[10 + at], "id": at} for at in range(9)]
    rows[0]["negatives"] = [TEXTS[30]]
    Path("corpus.txt").write_text("\n".join([*TEXTS[20:], TEXTS[10].upper(), TEXTS[0]]))
    options = "--corpus", "corpus.txt", "--range-min", 2, "--range-max", 30, "--negatives", 3
    mined = mine(rows, *options, *(["--margin", margin] if margin else []))
    peer = sentences.peer(encoder())
    for row, result in zip(rows, mined, strict=True):
        known = [other["positive"] for other in rows if other["query"] == row["query"]] + [
            row["query"],
            *row.get("negatives", []),
        ]
        candidates = [text for text in [*TEXTS[10:19], *TEXTS[20:], TEXTS[0]] if text not in known]
        own, *scores = peer.similarity(peer.encode(row["query"]), peer.encode([row["positive"], *candidates]))[
            0
        ].tolist()
        ranked = sorted(zip(scores, candidates, strict=True), reverse=True)[2:30]
        expected = [text for score, text in ranked if margin is None or score <= own - margin][:3]
        assert result == row | {"negatives": row.get("negatives", []) + expected}


def test_classes_give_rows_that_train_an_embedder_and_a_reranker(mine, make, encoder):
    classes = {text: f"class {at % 3}" for at, text in enumerate(TEXTS[:12])}
    mined = mine([{"text": text, "label": name} for text, name in classes.items()], "--sampling", "random")
    for row in mined:
        assert row["positive"] != row["query"]
        assert classes[row["positive"]] == classes[row["query"]] == row["category"]
        assert [classes[text] != row["category"] for text in set(row["negatives"])] == [True] * 5
    for kind in ("embedding", "reranker"):
        trainer = make(kind, "out.jsonl", {"model.name_or_path": encoder()})
        trainer.train()
        assert [len(row.answers) for row in trainer.data.train.examples] == [7 if kind == "embedding" else 6] * 12
        if kind == "embedding":
            assert len({row.targets.category for row in trainer.data.train.examples} - {None}) == 3


def test_bad_rows_are_named_and_nothing_is_written(espalier, encoder, no_weights):
    rows = write_jsonl(
        "in.jsonl", [{"query": "a", "positive": "b"}, {"query": "a"}, {"query": "a", "positive": "c", "score": 0}]
    )
    status, _, err = espalier("mine", encoder(), "--input", rows, "--output", "out.jsonl")
    assert (status, "line 2" in err, "line 3: it has a score" in err) == (2, True, True)
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("full", ["output", "vectors", "database"])
def test_a_full_disk_is_named_and_leaves_no_file(full, espalier, encoder, monkeypatch):
    def no_space(*given, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    def small_database(name, connect=sqlite3.connect):
        database = connect(name)
        database.execute("PRAGMA max_page_count = 8")
        return database

    rows = write_jsonl(
        "in.jsonl", [{"query": text, "positive": text * 40} for text in TEXTS[: 60 if full == "database" else 3]]
    )
    Path("out.jsonl.partial").write_text("the user's")
    faults = {
        "output": ("os.fsync", no_space, "cannot write out.jsonl"),
        "vectors": ("tempfile.TemporaryFile", no_space, "TMPDIR"),
        "database": ("sqlite3.connect", small_database, "database or disk is full"),
    }
    target, fault, message = faults[full]
    model = encoder()
    monkeypatch.setattr(target, fault)
    status, _, err = espalier("mine", model, "--input", rows, "--output", "out.jsonl")
    assert (status, message in err) == (1, True)
    assert [path.read_text() for path in Path().glob("*out*")] == ["the user's"]


def test_a_class_is_looked_up_once_for_all_its_rows(mine, monkeypatch):
    monkeypatch.setattr(mining, "TEXTS_AT_ONCE", 60)
    monkeypatch.setattr(mining, "VECTORS_AT_ONCE", 60)
    owners = []
    penalty = mining.Miner._penalty
    monkeypatch.setattr(mining.Miner, "_penalty", lambda *given: owners.append(given[1]) or penalty(*given))
    mine([{"text": text, "label": "ab"[at % 2]} for at, text in enumerate(TEXTS)])
    assert [owner for owner in owners if owner.startswith("class")] == ["class a", "class b"]


def test_another_spelling_of_a_known_text_or_class_is_no_negative(mine):
    rows = [{"query": "lost", "positive": "caf\u00e9", "category": "card"}]
    rows += [{"query": "stolen", "positive": "call", "category": "Card"}]
    Path("corpus.txt").write_text("Shipping, content, and returns\ncafe\u0301\nstolen\n", encoding="utf-8")
    mined = mine(rows, "--corpus", "corpus.txt", "--columns", '{"category": "category"}')
    assert [row["negatives"] for row in mined] == [["Shipping, content, and returns"]] * 2


def test_the_advice_on_a_corpus_without_a_header_can_be_followed(mine, espalier, encoder):
    rows = [{"query": "a", "positive": "b"}]
    Path("corpus.tsv").write_text("7\tthe first\n8\tthe second\n")
    arguments = "--input", write_jsonl("rows.jsonl", rows), "--output", "out.jsonl", "--corpus", "corpus.tsv"
    status, _, err = espalier("mine", encoder(), *arguments)
    assert (status, "--corpus-columns '[" in err) == (2, True)
    (row,) = mine(rows, "--corpus", "corpus.tsv", "--corpus-columns", '["id", "text"]')
    assert sorted(row["negatives"]) == ["the first", "the second"]


@pytest.mark.parametrize(
    ("content", "columns", "advice"),
    [
        ("a,b\n", None, """as in --columns '{"text": "Body"}', or"""),
        ("a,b\n", {"query": 0, "positive": 2}, "--columns.positive: rows.csv has 2 columns"),
        ("query\na\n", None, "name the field that holds it in --columns,"),
        ('{"dataset.columns": "a"}', None, "no layout has these fields: dataset.columns. Map them with --columns to"),
    ],
)
def test_advice_on_columns_names_the_option(content, columns, advice):
    Path("rows.csv").write_text(content)
    with pytest.raises(DataError, match=re.escape(advice)):
        mining.Miner(DataFile(Path("rows.csv")), columns=columns)


def test_outside_a_corpus_such_a_line_stays_a_header():
    Path("rows.txt").write_text("row id, text\n1, north\n")
    assert [row.fields["text"] for row in read_rows("rows.txt", "", RowParser("sft").names)] == ["north"]


@pytest.mark.parametrize(
    "positive",
    [
        "Tides at Hull High water comes twice a day.",
        "Tides at Hull: High water comes twice a day.",
        "High water comes twice a day.",
        {"title": "Hull's tides", "text": "High water comes twice a day."},
    ],
)
def test_a_querys_own_document_is_no_negative_with_or_without_its_title(positive, mine):
    query = json.loads((CASES / "mine_titled_queries.jsonl").read_text()) | {"positive": positive}
    (row,) = mine([query], "--corpus", CASES / "mine_titled_corpus.jsonl")
    assert sorted(row["negatives"]) == ["Rye bread Use a sour starter.", "The Hull ferry It sails each evening."]


def test_a_querys_instruction_stays_apart_from_it(mine):
    given = json.loads((CASES / "reranker_system_is_instruction.jsonl").read_text())
    assert mine([given])[0]["query"] == given["messages"]


def test_the_readers_options_are_flags(espalier, encoder):
    Path("rows.csv").write_bytes("Frage;positive\ncaf\u00e9;th\u00e9\n".encode("cp1252"))
    book = openpyxl.Workbook()
    for name in ("old", "new"):
        sheet = book.create_sheet(name)
        sheet.append(["text"])
        sheet.append([f"the {name} one"])
    book.save("corpus.xlsx")
    arguments = ["mine", encoder(), "--input", "rows.csv", "--corpus", "corpus.xlsx"]
    for added, advice in [
        (["--output", "out.csv"], "Name it 'out.jsonl'"),
        (["--output", "out.jsonl"], "--encoding cp1252"),
        (["--encoding", "cp125"], "--encoding: 'cp125' is not"),
        (["--encoding", "cp1252"], "holds it in --columns"),
        (["--columns", '{"query": "Frage", "category": "topic"}'], "--columns: no row of rows.csv has a field 'topic'"),
        (["--columns", '{"query": "Frage"}'], "Name one in --corpus-sheet"),
    ]:
        arguments += added
        status, _, err = espalier(*arguments)
        assert (status, advice in err, re.findall(r"dataset\.|train\.type|entry", err)) == (2, True, []), err
    assert espalier(*arguments, "--corpus-sheet", "new")[0] == 0
    expected = {"query": "caf\u00e9", "positive": "th\u00e9", "negatives": ["the new one"]}
    assert json.loads(Path("out.jsonl").read_text(encoding="utf-8")) == expected
