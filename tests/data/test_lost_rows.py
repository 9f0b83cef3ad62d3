"""Rows are left out only for a reason that the config gives, and the counts add up."""

import json
from collections import Counter

import pytest

from framework import UserError
from framework.core import DataError
from framework.data import DataCounts, LeftOut
from framework.data.audit import refuse_unreadable
from framework.data.example import RowFlag
from tests.support.rows import load, tokenizer_for, trained
from tests.support.runs import assistant, user, write_jsonl

SHORT = [{"prompt": f"Q{number}", "completion": "A"} for number in range(99)]
LONG = {"prompt": "Q" * 5000, "completion": "A"}
LIMITED = {"preprocessor.max_length": 100}


def test_the_limit_is_the_models_context(make):
    assert make("sft", [LONG]).data.longest > 5000
    earlier = make("sft", [LONG, SHORT[0]], {"dataset.rules": 1, "preprocessor.overflow": "drop"}).data
    assert (earlier.max_length, earlier.counts.train.left_out) == (4096, {LeftOut.TOO_LONG: 1})


def test_one_row_in_a_hundred_may_be_dropped_and_no_more(make):
    assert make("sft", [*SHORT, LONG], LIMITED).data.counts.train.left_out == {LeftOut.TOO_LONG: 1}
    with pytest.raises(UserError, match=r"(?s)1 of the 99 rows of dataset.train .*row 99.*preprocessor.overflow=drop"):
        make("sft", [*SHORT[1:], LONG], LIMITED)
    assert make("sft", [SHORT[0], LONG], LIMITED | {"preprocessor.overflow": "drop"}).data.counts.train.used == 1


def test_validation_rows_and_rows_that_truncating_cannot_save_count_too(make):
    with pytest.raises(UserError, match=r"1 of the 2 rows of dataset\.val are too long"):
        make("sft", SHORT, LIMITED, eval_dataset=[SHORT[0], LONG])
    truncating = LIMITED | {"preprocessor.overflow": "truncate"}
    with pytest.raises(UserError, match=r"(?s)truncating leaves no answer.*dataset.on_bad_row=skip"):
        make("sft", [SHORT[0], LONG], truncating)
    assert make("sft", [SHORT[0], LONG], truncating | {"dataset.on_bad_row": "skip"}).data.counts.train.used == 1


def test_at_the_models_own_limit_the_advice_is_not_to_raise_it(make):
    with pytest.raises(UserError, match="To keep them, use a model with a longer context"):
        make("dpo", [{"prompt": "Q" * 9000, "chosen": "A", "rejected": "B"}])


@pytest.mark.parametrize("kind", ["embedding", "reranker"])
@pytest.mark.parametrize("name", ["query", "positive", "negative"])
def test_long_texts_to_embed_or_rank_are_truncated(kind, name, make, encoder):
    rows = [{"query": "Q", "positive": "P", "negative": "N", name: "X" * 500}]
    options = {"model.name_or_path": encoder()}
    data = make(kind, rows, options).data
    assert (data.counts.train.used, data.counts.train.truncated, data.longest) == (1, 1, 200)
    with pytest.raises(UserError, match="is for language models"):
        make(kind, rows, options | {"preprocessor.overflow": "truncate_prompt"})


def decoded(row):
    return [tokenizer_for(None).decode(sequence.input_ids) for sequence in row.sequences]


def test_truncating_the_prompt_keeps_the_answers_and_the_turns():
    messages = [user("B" + "x" * 200 + "E"), assistant("One"), user("Short"), assistant("Two")]
    settings = {"max_length": 80, "overflow": "truncate_prompt"}
    (row,) = load([{"messages": messages}], **settings).examples
    assert row.length == 80
    kept = user("B" + "x" * decoded(row)[0].count("x") + "E")
    assert decoded(row) == [tokenizer_for(None).apply_chat_template([kept, *messages[1:]], tokenize=False)]
    assert trained([{"messages": messages}], **settings) == [["One<|im_end|>\n", "Two<|im_end|>\n"]]


def test_both_answers_of_a_pair_get_the_same_cut_prompt_and_a_long_answer_is_never_cut():
    rows = [{"prompt": "Q" * 200, "chosen": "A" * length, "rejected": "B"} for length in (20, 200)]
    data = load(rows, kind="dpo", max_length=80, overflow="truncate_prompt")
    chosen, rejected = decoded(data.examples[0])
    assert chosen.replace("A" * 20, "B") == rejected
    assert (data.examples[0].length, data.counts().truncated) == (80, 1)
    assert "even with its prompt cut" in data.dropped[0].reason


@pytest.mark.parametrize("where", ["dataset", "entry", "validation"])
def test_max_rows_is_a_seeded_sample_of_the_whole_file(where, make):
    path = write_jsonl("sorted.jsonl", [{"prompt": f"Q{n}", "completion": "ABCD"[n // 50]} for n in range(200)])
    entry = {"name_or_path": path, "max_rows": 40}
    options = {
        "dataset": {"dataset.train": path, "dataset.max_rows": 40},
        "entry": {"dataset.train": entry},
        "validation": {"dataset.train": path, "dataset.val": entry},
    }[where]

    def rows(**changes):
        data = make("sft", None, options | changes).data.sets[-1]
        assert data.counts().left_out == {LeftOut.MAX_ROWS: 160}
        return [example.row for example in data.examples]

    sample = rows()
    assert min(Counter((row - 1) // 50 for row in sample)[part] for part in range(4)) >= 5
    assert sample == rows() == sorted(set(sample))
    assert (sample == rows(**{"train.seed": 7})) == (where == "validation")
    assert rows(**{"dataset.sample": "first"}) == list(range(1, 41))


def test_every_row_that_is_read_is_counted_once(make):
    rows = [*SHORT[:20], LONG, {"prompt": "Q"}, SHORT[0] | {"weight": 0}, SHORT[0] | {"label": False}]
    options = {"preprocessor.overflow": "drop", "dataset": {"on_bad_row": "skip", "max_rows": 10, "val_ratio": 0.2}}
    counts = make("sft", rows, LIMITED | options).data.counts
    assert (counts.train.read, counts.train.used, counts.val[""].used) == (24, 8, 2)
    once = dict.fromkeys(("too_long", "malformed", "masked", "undesirable"), 1)
    assert counts.train.left_out == {**once, "max_rows": 10, "held_out": 2}
    assert counts.train.labels == 8 * len(["A", "<|im_end|>", "\n"])
    assert DataCounts.from_dict(json.loads(json.dumps(counts.to_dict()))) == counts
    assert "24 rows read, 8 used" in counts.lines()[0]


def test_a_row_that_gives_several_examples_is_one_row():
    data = load([{"text": "X" * 25}, {"text": "XX"}], max_length=10, overflow="split")
    assert (len(data.examples), data.counts().read, data.counts().labels) == (4, 2, 27)


def test_a_set_in_a_script_that_the_tokenizer_lacks_is_refused(monkeypatch):
    monkeypatch.setattr("framework.data.tokens.vocabulary.Vocabulary.unknown_id", tokenizer_for(None).vocab["X"])
    refuse_unreadable(some := load([{"text": "XXXX"}, {"text": "AAAA"}]))
    assert some.examples.having(RowFlag.UNKNOWN_TOKENS).tolist() == [True, False]
    with pytest.raises(DataError, match="Use a model that knows this language"):
        refuse_unreadable(load([{"text": "XXXX"}]))
