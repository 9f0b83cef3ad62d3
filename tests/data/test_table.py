import csv
import gzip
import io
import random
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from framework import UserError
from framework.data import RowError, RowParser, Texts, read_rows

HEADER = ["sentence1", "sentence2", "score"]
CELLS = [["NA", 'say "hi", then; go', "4.5"], ["007", "two\nlines\t你好", "0"], ["null", " padded ", "1"]]
CLEAN = [Texts(row[:2], float(row[2]), symmetric=True) for row in CELLS]


def written(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def read(content, name="rows.csv", columns=None, group="embedding"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    parser = RowParser(group, columns)
    return [row.problem or parser(row.fields) for row in read_rows(name, "set", parser.names)]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "lines",
    [
        [HEADER, *CELLS],
        [[" Sentence 1", "SENTENCE2 ", "Score"], *CELLS],
        [["Exported pairs, March"], [], HEADER, CELLS[0], [], ["", "", ""], *CELLS[1:]],
        [["Pairs", "", ""], [*HEADER, ""], *([*row, ""] for row in CELLS)],
        [HEADER, CELLS[0], HEADER, *CELLS[1:]],
        [HEADER, *([*row[:2], row[2].replace(".", ",")] for row in CELLS)],
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_rows(lines, delimiter):
    for name, encoding, ending in (("rows.csv", "utf-8-sig", "\r\n"), ("rows.txt", "utf-16", "\n")):
        content = written(lines, delimiter=delimiter, lineterminator=ending).encode(encoding)
        assert read(content, name) == read(gzip.compress(content), f"{name}.gz") == CLEAN


@pytest.mark.parametrize("seed", range(30))
def test_random_cells_survive_any_dialect(seed):
    draw = random.Random(seed)
    rows = [["x" + "".join(draw.choices('ab ,;\t"\n|é', k=draw.randint(0, 8))) for _ in "12"] for _ in range(6)]
    dialect = {"delimiter": draw.choice(",;\t"), "quoting": draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
    assert read(written([["query", "positive"], *rows], **dialect)) == [Texts(row) for row in rows]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("header", [[], [HEADER]])
def test_columns_by_position(delimiter, header):
    content = written([*header, *CELLS], delimiter=delimiter)
    assert read(content, columns={"sentence1": 0, "sentence2": "1", "score": 2}) == CLEAN


def test_a_space_after_every_delimiter_is_no_part_of_the_text():
    rows, expected = 'a, "b, c"\nd, e\n', [Texts(["a", "b, c"]), Texts(["d", "e"])]
    assert read(f"query, positive\n{rows}") == read(rows, columns={"query": 0, "positive": 1}) == expected


def test_a_first_row_that_reads_like_a_field_is_kept():
    assert len(read("text,a\nlabel,b\n", columns={"text": 0, "label": 1})) == 2


def test_quotes_in_an_unquoted_tsv_stay_text():
    rows = [['"Well', "a"], ["b", '"c" d'], ['so"', "e"]]
    content = "".join("\t".join(row) + "\n" for row in [["query", "positive"], *rows])
    assert read(content, "rows.tsv") == [Texts(row) for row in rows]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_parquet_whatever_its_name(compress):
    rows = [{"query": "q", "positive": "p", "negatives": negatives} for negatives in (None, [], ["m", "n"])]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    content = Path("rows.parquet").read_bytes()
    assert read(compress(content)) == [Texts(["q", "p"]), Texts(["q", "p"]), Texts(["q", "p", "m", "n"])]
    with pytest.raises(UserError, match="Parquet data is damaged"):
        read(compress(content[:-20]))


def test_plain_text_is_a_row_a_line():
    rows = read("[1] The text, as is\n\nquery, positive? No.\n", "book.txt", group="sft")
    assert [answers[0].text for answers in rows] == ["[1] The text, as is", "query, positive? No."]


def test_a_ragged_row_costs_no_other():
    first, second, third = read('query,positive\na,b,c\n"a"b,c\nd,e\n')
    assert ("has 3 cells" in first, "quotes do not match" in second, third) == (True, True, Texts(["d", "e"]))


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("a man,a boy,1.5\n", None, "'a man,a boy,1.5', is not a header with a known field"),
        ("a,b,1\n", {"sentence1": 1, "sentence2": 2, "score": 3}, "has 3 columns, so none is number 3"),
        ('query,positive\na,b\n"c,d\ne,f\n', None, "line 3: a quote opens here"),
        ("query,positive,Query\n", None, "has the column 'query' twice"),
        (b"PK\x03\x04\x14\x00", None, "Excel workbook"),
        ("query,positive\na,é\n".encode("cp1252"), None, "rows.csv: this is not UTF-8"),
    ],
)
def test_a_table_that_cannot_be_read_is_named(content, columns, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(content, columns=columns)


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"anchor": "q", "positive": "p", "negative_1": "m", "Negative 2": "n"}, Texts(["q", "p", "m", "n"])),
        ({"query": "q", "pos": ["p"], "neg": ["m", "n"]}, Texts(["q", "p", "m", "n"])),
        ({"query": "q", "positive": "[1]", "negatives": '["m", "n"]'}, Texts(["q", "[1]", "m", "n"])),
        ({"query": "q", "positive": "p", "negatives": "['m']", "label": "faq"}, Texts(["q", "p", "m"])),
        ({"query": "q", "positive": "p", "negative": "", "label": "0"}, Texts(["q", "p"], score=0)),
        (
            {"messages": said("q"), "positive_messages": [said("p")], "negative_messages": [said("m")], "label": 1.0},
            Texts(["q", "p", "m"], score=1),
        ),
        ({"text": 12, "label": 3.0}, Texts(["12"], category="3", symmetric=True)),
        ({"sentence1": "a", "sentence2": "b", "label": True}, Texts(["a", "b"], score=1, symmetric=True)),
    ],
)
def test_layouts_of_rows_to_embed(row, expected):
    assert RowParser("embedding")(row) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"query": "q", "positive": []}, "'positive' holds 0 texts"),
        ({"query": " ", "positive": "p"}, "'query' is empty"),
        ({"query": "q", "positive": "p", "negatives": ["m", None]}, "'negatives[1]' is null"),
        ({"sentence1": "a", "sentence2": "b", "score": "nan"}, "'score' is 'nan'. It should be a number"),
        ({"sentence1": "a", "sentence2": "b"}, "'score' is missing"),
        ({"text": "a", "label": ""}, "'label' is empty"),
    ],
)
def test_a_bad_row_to_embed_is_named(row, message):
    with pytest.raises(RowError, match=re.escape(message)):
        RowParser("embedding")(row)
