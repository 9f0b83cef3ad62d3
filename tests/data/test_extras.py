"""An example carries the fields that its parser names, and a row without any keeps its released hash."""

import dataclasses
import datetime
from pathlib import Path

import numpy as np
import pytest

from framework.core import DataError
from framework.data import Encoder, Example, RowParser, Rows, TokenizedSet, TokenSequence, tokenize_sources
from framework.data.example import RowFlag
from framework.data.readers.sources import sources_of
from framework.data.targets import ClassLabels, Feedback, TextRelations
from framework.data.tokens.store import TokenStore, to_batch, write_batches
from tests.support import tiny
from tests.support.runs import write_jsonl

ROW = {"prompt": "Q", "completion": "A"}


def load(source, extra_fields=("answer",), columns=None, max_length=10, **options):
    parser, encoder = RowParser("sft", columns, extra_fields), Encoder(tiny.tokenizer(template=None))
    return tokenize_sources("set", sources_of(source, "dataset.train"), parser, encoder, max_length, **options)


def sequence(*ids):
    return TokenSequence(np.array(ids, np.int32), np.arange(len(ids)) > 1)


def test_any_json_value_reaches_the_example_and_survives_the_cache():
    values = ["é", 7, 1.5, None, False, [1, {"b": 2, "a": []}]]
    path = write_jsonl("rows.jsonl", [ROW | {"answer": value, "unused": 1} for value in values])
    assert [example.extras for example in load(path, ()).examples] == [{}] * len(values)
    for _ in range(2):
        assert [example.extras for example in load(path).examples] == [{"answer": value} for value in values]
    assert len(list(Path("cache/tokens").glob("*.arrow"))) == 2


def test_table_headers_and_renamed_columns_know_extra_fields():
    Path("rows.csv").write_text("prompt,completion,Test Cases,gold\nQ,A,x,4\n")
    (example,) = load("rows.csv", ("answer", "test_cases"), {"answer": "gold"}).examples
    assert example.extras == {"answer": "4", "test_cases": "x"}
    assert "answer" in RowParser("sft", extra_fields=["answer"]).field_names


def test_a_truncated_row_keeps_its_extras():
    (example,) = load([ROW | {"completion": "A" * 20, "answer": 1}], overflow="truncate").examples
    assert (example.remarks, example.extras) == (RowFlag.TRUNCATED, {"answer": 1})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW, r"field 'answer' is missing \(the row has: prompt, completion\)\. Add it, or .* dataset\.columns"),
        (ROW | {"answer": datetime.date(2024, 1, 2)}, "field 'answer' is not a JSON value .*date.* Give it as text"),
        (ROW | {"answer": [float("nan")]}, "field 'answer' is not a JSON value"),
    ],
)
def test_a_missing_or_non_json_extra_makes_a_bad_row(row, message):
    rows = [ROW | {"answer": 1}, row]
    with pytest.raises(DataError, match=f"row 2: {message}"):
        load(rows)
    assert len(load(rows, on_bad_row="skip").examples) == 1


def test_extras_count_in_the_content_hash_but_their_order_does_not():
    answers = [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1, "b": 3}]
    rows = [ROW | {"answer": answer} for answer in answers]
    first, reordered, other = load(rows).examples.column("content")
    assert first == reordered != other
    assert first != load(rows, ()).examples.column("content")[0]


def test_hashes_are_those_that_released_checkpoints_hold():
    """The values were computed by commit 587deb7. A run resumes only if its data gives the same ones."""
    examples = [
        Example(1, "", [[sequence(1, 2, 3), sequence(1, 2, 4, 5)]]),
        Example(2, "", [[sequence(1, 2, 3)], [sequence(1, 2, 6)]], targets=Feedback((True, False))),
        Example(3, "", [[sequence(7, 8, 9)], [sequence(9, 8, 7)]], targets=TextRelations((1, 2), 0.5, "é")),
    ]
    assert Rows.of(examples).column("content").tolist() == [
        6465800449504484717,
        -6069997024261551156,
        3679213824072242646,
    ]
    assert Rows.of(examples).column("prompt").tolist() == [
        -1871280535689632213,
        -1871280535689632213,
        7889012223464050716,
    ]
    assert Rows.of(examples).column("category").tolist() == [0, 0, 3394012004367669963]
    assert (
        TokenizedSet("set", examples).fingerprint()
        == "61cf08465bcf66c2113f0c75d043dce7c7b4ee9bf20337690571b401e224b4be"
    )


@pytest.mark.parametrize(
    "targets", [None, Feedback((False,)), TextRelations((2**55,), 0.25, "faq"), ClassLabels(("a",), True)]
)
def test_the_store_keeps_every_field_of_an_example(targets):
    fields = {
        "has_gold_answer": False,
        "targets": targets,
        "remarks": RowFlag.TRUNCATED | RowFlag.SYMMETRIC,
        "extras": {"place": [1], "lengths": None},
        "weight": 0.5,
        "columns": {"topic": ["a"]},
        "prompt": [{"role": "user", "content": "Hi"}],
    }
    assert {field.name for field in dataclasses.fields(Example)} == {*fields, "row", "place", "answers"}
    with open("store.arrow", "w+b") as file:
        write_batches(file, [to_batch([Example(1, "old, line 4", [[sequence(1, 2, 3)]], **fields)], "old")])
        example = TokenStore("store.arrow", "new").example(0, 9)
    assert (example.row, example.place) == (9, "new, line 4")
    assert repr({name: getattr(example, name) for name in fields}) == repr(fields)
