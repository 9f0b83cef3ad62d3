from pathlib import Path

import pytest

from framework.core import DataError
from framework.data import Encoder, RowParser, tokenize_sources
from framework.data.readers.sources import sources_of
from tests.support import tiny

GOOD = {"prompt": "QQ", "chosen": "A", "rejected": "B"}
LONG_PROMPT = GOOD | {"prompt": "Q" * 10}
LONG_ANSWER = GOOD | {"rejected": "B" * 8}


def tokenize(rows, columns=None, kind="dpo", **options):
    """Without a template, each capital is a token, and one more ends the answer."""
    encoder = Encoder(tiny.tokenizer(template=None))
    return tokenize_sources("set", sources_of(rows, "set"), RowParser(kind, columns), encoder, 10, **options)


def test_long_rows_are_dropped_and_counted():
    data = tokenize([LONG_PROMPT, GOOD | {"rejected": "B" * 7}, LONG_ANSWER])
    assert [(example.row, example.length) for example in data.examples] == [(2, 10)]
    assert [(row.row, row.reason[:9]) for row in data.dropped] == [(1, "12 tokens"), (3, "11 tokens")]
    assert "2 dropped" in data.summary()


def test_truncating_never_leaves_an_empty_answer():
    data = tokenize([LONG_PROMPT, LONG_ANSWER], overflow="truncate")
    assert [[sequence.label_count for sequence in example.sequences] for example in data.examples] == [[2, 8]]
    assert "truncating leaves no answer" in data.dropped[0].reason
    assert "1 truncated" in data.summary()


def test_overflow_can_be_an_error_and_no_rows_left_always_is():
    with pytest.raises(DataError, match="set, row 2: 11 tokens"):
        tokenize([GOOD, LONG_ANSWER], overflow="error")
    with pytest.raises(DataError, match=r"(?s)set has no rows left.*row 1: 12 tokens"):
        tokenize([LONG_PROMPT]).require_rows()


def test_bad_rows_are_reported_together_or_skipped():
    rows = [GOOD | {"chosen": None}, GOOD, {"prompt": "Q"}]
    with pytest.raises(DataError, match=r"(?s)2 rows.*row 1: field 'chosen' is null.*row 3: field 'chosen' is missing"):
        tokenize(rows)
    data = tokenize(rows, on_bad_row="skip")
    assert ([example.row for example in data.examples], [row.row for row in data.dropped]) == ([2], [1, 3])


def test_a_column_that_no_row_has_is_a_mistake():
    with pytest.raises(DataError, match=r"dataset\.columns\.system: no row of set has a field 'sistem'"):
        tokenize([GOOD], {"system": "sistem"})


def test_a_number_is_trained_as_it_was_written():
    Path("rows.jsonl").write_text('{"prompt": "Q", "completion": 1.10}')
    (example,) = tokenize("rows.jsonl", kind="sft").examples
    assert tiny.tokenizer().decode(example.sequences[0].input_ids) == "Q1.10<|im_end|>"
