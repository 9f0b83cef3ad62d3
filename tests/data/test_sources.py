"""Workbooks, Arrow folders, DataFrames, plain text, many shards, and input past the limits."""

import datetime
import gzip
import json
import resource
from pathlib import Path

import datasets
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from framework import UserError
from framework.data import Encoder, RowParser, read_rows, tokenize_sources
from framework.data.readers.sources import sources_of
from framework.data.tokens import workers
from framework.data.tokens.vocabulary import Vocabulary
from tests.support import tiny
from tests.support.rows import CASES, load, tokenizer_for, tokens, trained, warnings_of
from tests.support.runs import assistant, chats, user, write_jsonl

CALLS = [json.loads(line) for line in (CASES / "tool_calls_struct.jsonl").read_text().splitlines()]
PADDED = CASES / "tool_calls_struct.parquet"


def saved(dataset):
    dataset.save_to_disk("saved")
    return "saved"


def arrow_file():
    table = pyarrow.parquet.read_table(PADDED)
    with pyarrow.ipc.new_file("rows.arrow", table.schema) as writer:
        writer.write(table)
    return "rows.arrow"


def padded_dataset():
    return datasets.Dataset(pyarrow.parquet.read_table(PADDED))


@pytest.mark.parametrize(
    "source",
    [
        lambda: pandas.DataFrame(CALLS),
        lambda: pandas.read_parquet(PADDED),
        lambda: pyarrow.parquet.read_table(PADDED),
        padded_dataset,
        lambda: saved(padded_dataset()),
        lambda: saved(datasets.Dataset.from_list(CALLS, on_mixed_types="use_json")),
        lambda: saved(datasets.DatasetDict(train=padded_dataset(), test=padded_dataset().select([0]))),
        arrow_file,
    ],
)
def test_tables_give_the_tokens_of_the_json_file(source):
    assert tokens(load(source(), "qwen2_5")) == tokens(load(CALLS, "qwen2_5"))


def test_a_saved_data_set_trains_and_validates_by_its_splits(make):
    rows = chats(6)
    saved(datasets.DatasetDict(train=datasets.Dataset.from_list(rows[:4]), test=datasets.Dataset.from_list(rows[4:])))
    with pytest.raises(UserError, match=r"has the splits train, test\. Name one"):
        make("sft", None, {"dataset": {"train": "saved", "val": "saved"}})
    data = make("sft", None, {"dataset": {"train": "saved", "val": {"name_or_path": "saved", "split": "test"}}}).data
    assert [len(one.examples) for one in data.sets] == [4, 2]


def test_a_data_frames_missing_values_are_empty():
    frame = pandas.DataFrame([{"instruction": "Q", "output": "A"}, {"instruction": "Q", "input": "I", "output": 7}])
    assert tokens(load(frame)) == tokens(
        load([{"prompt": "Q", "completion": "A"}, {"prompt": "Q\nI", "completion": "7"}])
    )


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def test_a_workbook_is_read_as_it_is_shown():
    values = ["007", 7, 0.5, 1.1, 0.1 + 0.2, datetime.date(2024, 2, 1), True, "a_x000D_\nb"]
    book = workbook(
        Notes=[["Collected in March"]],
        Data=[["Support log"], [], ["Prompt", "Completion"], *(["Q", value] for value in values)],
    )
    book["Data"]["B6"].number_format, book["Data"]["B7"].number_format = "0%", "0.00"
    book.save("rows.xlsx")
    shown = ["007", "7", "50%", "1.10", "0.3", "2024-02-01", "TRUE", "a\nb"]
    assert trained("rows.xlsx") == [[f"{text}<|im_end|>\n"] for text in shown]


def test_a_workbook_with_several_tables_or_a_broken_cell_is_named():
    workbook(train=[["prompt", "completion"], ["Q", "A"]], test=[["prompt", "completion"], ["Q", "#N/A"]]).save(
        "rows.xlsx"
    )
    with pytest.raises(UserError, match="the sheets 'train', 'test' all hold rows"):
        load("rows.xlsx")
    assert len(load({"name_or_path": "rows.xlsx", "sheet": "train"}).examples) == 1
    with pytest.raises(UserError, match="sheet 'test', row 2: cell B2 shows the error #N/A"):
        load({"name_or_path": "rows.xlsx", "sheet": "test"})


def test_wrapped_text_is_pointed_out_and_can_be_read_by_paragraph_or_whole():
    paragraphs = ["The ferry leaves the northern quay at nine and is\nback by noon.", "Content"]
    Path("book.txt").write_text("\n\n".join(paragraphs) + "\n")
    assert "1 rows go on with the sentence of the line before" in warnings_of(load("book.txt"))
    for unit, texts in (("paragraph", paragraphs), ("document", ["\n\n".join(paragraphs)])):
        assert tokens(load({"name_or_path": "book.txt", "sample_by": unit})) == tokens(
            load([{"text": one} for one in texts])
        )


def test_a_first_line_that_is_an_ordinary_word_is_no_header():
    Path("book.txt").write_text("Content\nOnce\n")
    assert [row.fields for row in read_rows("book.txt", "", RowParser("sft").names)] == [
        {"text": "Content"},
        {"text": "Once"},
    ]


def test_splitting_trains_every_token_of_a_document_once():
    rows = [{"text": "".join(map(str, range(200)))}, {"text": "AB"}, {"prompt": "Q" * 60, "completion": "A"}]
    assert "Set preprocessor.overflow=split" in load(rows, max_length=50).dropped[0].reason
    data, whole = load(rows, max_length=50, overflow="split"), load(rows).examples[0].sequences[0]
    parts = [row.sequences[0] for row in data.examples if row.row == 1]
    assert [token for part in parts for token in part.input_ids[part.trained]] == whole.input_ids[1:].tolist()
    assert (max(map(len, parts)), data.examples[-1].row, data.dropped[0].row) == (50, 2, 3)
    assert {row.row for row in data.hold_out(0.1, 0, "val")[1].examples} == {2}


@pytest.mark.slow
def test_more_shards_than_open_files_and_an_empty_one():
    for number, row in enumerate(chats(150)):
        write_jsonl(f"shard-{number:03d}.jsonl", [row])
    Path("shard-x.jsonl").touch()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 50, limits[1]))
    try:
        data = load("shard-*.jsonl")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert tokens(data) == tokens(load(chats(150)))
    assert "shard-x.jsonl is empty" in warnings_of(data)


def test_worker_processes_give_the_result_of_one(monkeypatch):
    rows = [row | {"id": 1} for row in chats(60)]
    rows[31] = {}
    expected = load(rows, on_bad_row="skip")
    pools, pool = [], workers.ProcessPoolExecutor
    monkeypatch.setattr(workers, "ProcessPoolExecutor", lambda *given: pools.append(1) or pool(*given))
    monkeypatch.setattr(workers.os, "sched_getaffinity", lambda process: {0, 1})
    monkeypatch.setattr("framework.data.tokens.tokenizing.BATCH_ROWS", 7)
    data = load(write_jsonl("rows.jsonl", rows), on_bad_row="skip")
    assert (len(pools), data.fingerprint(), data.dropped[0].row) == (1, expected.fingerprint(), 32)
    assert data.tally.unused == {"id": [59, "rows.jsonl, line 1"]}


@pytest.fixture
def encoded(monkeypatch):
    """The number of characters in each text that is given to the tokenizer."""
    sizes, encode = [], Vocabulary._encode
    monkeypatch.setattr(Vocabulary, "_encode", lambda self, texts: sizes.extend(map(len, texts)) or encode(self, texts))
    return sizes


def agent_trace(turns):
    messages = [user("Look them all up.")]
    for number in range(turns):
        call = {"function": {"name": "tide", "arguments": {"port": f"port {number}"}}}
        messages += [
            assistant(f"Next is {number}.") | {"tool_calls": [call]},
            {"role": "tool", "content": f"{number} " * 80},
        ]
    return {"messages": [*messages, assistant("Done.")]}


def test_a_long_trace_is_tokenized_once_and_dropped_with_its_true_length(encoded):
    row, tokenizer = agent_trace(40), tokenizer_for("qwen3")
    text = tokenizer.apply_chat_template(RowParser("sft")(row)[0].messages, tokenize=False)
    (example,) = load([row], "qwen3").examples
    assert sum(encoded) < 1.5 * len(text)
    assert example.sequences[-1].input_ids.tolist() == tokenizer.encode(text)
    assert load([row], "qwen3", max_length=500).dropped[0].reason.startswith(f"{example.length:,} tokens")


@pytest.mark.parametrize(
    "row", [{"prompt": "word " * 3_000_000, "completion": "A"}, {"text": "word " * 3_000_000}], ids=list
)
def test_a_huge_text_is_dropped_without_tokenizing_it(row, encoded):
    assert load([row], max_length=4096).dropped[0].reason.startswith("at least")
    assert sum(encoded) < 500_000


def test_a_huge_answer_is_truncated_like_a_long_one():
    huge, long = ([{"prompt": "Q", "completion": "the word " * count}] for count in (200_000, 100))
    assert tokens(load(huge, max_length=64, overflow="truncate")) == tokens(
        load(long, max_length=64, overflow="truncate")
    )


@pytest.mark.slow
def test_files_that_expand_get_a_true_message():
    Path("blank.jsonl.gz").write_bytes(gzip.compress(b"\n" * 2**24))
    with pytest.raises(UserError, match="it has over 1,048,576 blank lines"):
        load("blank.jsonl.gz")
    text = pyarrow.DictionaryArray.from_arrays([0] * 2000, ["a" * (2**24 + 1)])
    pyarrow.parquet.write_table(
        pyarrow.table({"text": text}),
        "huge.parquet",
        compression="zstd",
        store_schema=False,
        dictionary_pagesize_limit=2**25,
    )
    with pytest.raises(UserError, match="row 9, and 8 rows before it: it has over 16,777,216 characters"):
        load("huge.parquet")


def test_a_row_of_many_keys_gets_a_short_message():
    keys = ", ".join(f'"k{number}": 1' for number in range(20_000))
    Path("rows.jsonl").write_text(f'{{{keys}}}\n{{{keys}, "k19999": 2}}\n')
    with pytest.raises(UserError, match=r"(?s)and 19,980 more.*field 'k19999' is given twice") as caught:
        load("rows.jsonl")
    assert len(str(caught.value)) < 1000


def test_rows_with_one_problem_share_a_line_and_skipping_all_is_not_advised():
    with pytest.raises(UserError) as caught:
        tokenize_sources("set", sources_of(chats(154), "set"), RowParser("sft"), Encoder(tiny.tokenizer(None)), 99)
    _, line = str(caught.value).splitlines()
    assert "Set preprocessor.chat_template. The same holds for 153 more rows, such as row 2; row 3" in line
    assert load([*chats(154), {"text": "ab"}], max_length=9).summary().count("more than preprocessor.max_length") == 1
