"""Input past a limit is refused before it is expanded, and input within the limits is read whole.

`python -m tests.soak.limits` measures these cases and more through the commands.
"""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from framework import UserError
from framework.convert.shell import read_commands
from framework.core.limits import MAX_VALUES, is_small_literal, spells_too_many_values
from framework.data import RowParser, read_rows
from framework.data.readers import columnar
from framework.data.readers.arrow_sizes import file_messages, limit_exceeded_by, message_bytes
from tests.support import oversized
from tests.support.oversized import HEADER, MIB, cell

CHEAP_CASES = [
    *("last-row", "last-column", "cell-of-70-mib", "many-cells", "many-formats"),
    *("parquet-in-zstd", "parquet-pages", "parquet-list"),
    *("arrow-file", "arrow-stream", "arrow-dictionary", "arrow-nulls", "arrow-shared-text"),
    *("line-in-gz", "line-of-200-mib", "json-list", "json-depth", "csv-header", "csv-commas"),
]


def fields(source, columns=None):
    rows = list(read_rows(source, "rows", RowParser("sft", columns).names))
    if problems := [f"{row.place}: {row.problem}" for row in rows if row.problem]:
        raise UserError(problems[0])
    return [row.fields for row in rows]


@pytest.mark.slow_except("last-*", "json-depth")
@pytest.mark.parametrize("case", CHEAP_CASES)
def test_a_file_past_a_limit_is_refused(case):
    write, message = oversized.ROW_FILES[case]
    name = write()
    with pytest.raises(UserError, match=f"^{name}.*{message}"):
        fields(name)


@pytest.mark.parametrize("case", ["repeated-variable", "doubled-variable", "many-variables", "deep-blocks"])
def test_a_script_past_a_limit_is_refused(case, espalier):
    write, message = oversized.SCRIPTS[case]
    status, _, err = espalier("convert", write())
    assert (status, message in err) == (2, True)


def test_a_number_that_a_script_keeps_squaring_is_left_unknown():
    (first, _), (last, _) = read_commands("A=4\nA=$((A*A))\necho $A\n" + "A=$((A*A))\n" * 40 + "echo $A")
    assert (first, last[1].isdecimal()) == (["echo", "16"], False)


def test_far_cells_and_rows_of_a_workbook_are_read_in_any_order():
    rows = [f'<row r="{at}">{cell(f"XFD{at}", "far")}{cell(f"A{at}", f"row {at}")}</row>' for at in (2**20, 5)]
    expected = [{"text": f"row {at}", "column XFD": "far"} for at in (2**20, 5)]
    assert fields(oversized.workbook(HEADER, *rows)) == expected
    assert [(row["0"], len(row)) for row in fields(oversized.workbook(*rows), {"text": 0})] == [
        (row["text"], 2) for row in expected
    ]


def test_a_compressed_arrow_batch_is_measured_without_reading_it():
    with open(oversized.arrow(oversized.texts(3, 2), batches=2), "rb") as file:
        assert list(map(message_bytes, file_messages(file))) == [6 * MIB + 4 * 8] * 2  # The texts, and four offsets.


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("kind", [pa.string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())], ids=str)
def test_compressed_arrow_is_read_whole(kind, new):
    texts = ["a", None, "a text that is too long to lie in its view", "a"]
    name = oversized.arrow(pa.array(texts, kind), new, batches=2)
    Path("rows.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    assert fields(name) == fields("rows.gz") == [{"text": text} for text in texts * 2]


def test_only_the_oversized_row_of_a_table_is_refused():
    nulls = pa.Array.from_buffers(pa.null(), 2 * MIB + 2, [None])
    lists = pa.ListArray.from_arrays([0, 1, 2 * MIB + 1, 2 * MIB + 2], nulls)
    table = pa.table({"inner": pa.StructArray.from_arrays([lists], ["items"])})
    assert [row.fields for row in read_rows(table, "")] == [
        {"inner": {"items": [None]}},
        None,
        {"inner": {"items": [None]}},
    ]


def test_a_slice_of_maps_is_measured_alone():
    keys = pa.array(["a", "b"])
    maps = pa.MapArray.from_arrays([0, 1, 2], keys, pa.concat_arrays([oversized.texts(1, 0), oversized.texts(1, 65)]))
    batch = pa.record_batch({"map": maps})
    assert [limit_exceeded_by(batch.slice(at, 1)) is None for at in (0, 1)] == [True, False]


def test_a_batch_of_parquet_holds_no_texts_of_earlier_ones(monkeypatch):
    monkeypatch.setattr(columnar, "MAX_CHARACTERS", 2**16)
    rows = [{"text": f"{number:0100}"} for number in range(20_000)]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "rows.parquet", dictionary_pagesize_limit=2**10)
    sizes = []
    monkeypatch.setattr(columnar, "limit_exceeded_by", lambda batch: sizes.append(batch.get_total_buffer_size()))
    assert fields("rows.parquet") == rows
    assert max(sizes) < 2**18


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl"])
def test_commas_and_brackets_in_a_text_are_no_values(name):
    row = {"text": '\\",[' * (MAX_VALUES + 9), "path": "a\\", "more": ",{" * 9}
    Path(name).write_text(json.dumps([row, row] if name == "rows.json" else row))
    assert fields(name)[-1] == row


def test_values_are_counted_before_they_are_parsed():
    assert [spells_too_many_values(json.dumps([0] * count)) for count in (MAX_VALUES, MAX_VALUES + 2)] == [False, True]
    assert [is_small_literal(repr(value)) for value in (["it's " * MIB], [None] * MIB)] == [True, False]


def test_rows_in_memory_have_the_limits_of_a_file():
    with pytest.raises(UserError, match="row 9, and 8 rows before it: it has over 1,048,576 values"):
        fields([{"text": [0] * 2 * MIB}] * 20)
