"""A workbook's cells that look filled, and that the file stores as empty."""

from pathlib import Path

import openpyxl
import pytest

from framework.data import RowParser, read_rows
from framework.data.readers import merged_cells
from framework.data.readers.row import DataFile
from tests.support.rows import CASES


def read(path, **options):
    rows = read_rows(DataFile(Path(path), **options), "", RowParser("sft").names)
    return [row.problem or list(row.fields.values()) for row in rows]


def saved(rows, *ranges):
    """The ranges are only declared, so that their other cells keep their values, as under LibreOffice."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in ranges:
        book.active.merged_cells.add(cells)
    book.save("rows.xlsx")
    return "rows.xlsx"


@pytest.mark.parametrize("block", [7, 2**20])
def test_a_merged_cell_holds_for_each_of_its_rows(block, monkeypatch):
    monkeypatch.setattr(merged_cells, "_SCANNED_AT_ONCE", block)
    context = "The mill opened in 1871 and shut in 1950."
    expected = [[context, "When did it open?", "1871"], [context, "When did it shut?", "1950"]]
    assert read(CASES / "merged_context.xlsx") == expected


def test_an_earlier_run_keeps_its_empty_cells(make):
    def rows(rules):
        trainer = make("sft", str(CASES / "merged_context.xlsx"), {"dataset.rules": rules})
        return [
            "mill" in trainer.data.tokenizer.decode(row.sequences[0].input_ids) for row in trainer.data.train.examples
        ]

    assert (rows(4), rows(3)) == ([True, True], [True, False])


def test_titles_tall_rows_wide_columns_and_hidden_values():
    rows = [
        ["Questions"],
        ["context", "prompt", None, "completion"],
        ["C", "Q1", None, "A1"],
        [None, "hidden", None, None],
        ["hidden", "Q2", None, "A2"],
        [None, "Q3", None, "A3"],
        ["Part two"],
    ]
    *found, problem = read(saved(rows, "A1:D1", "B2:C2", "A3:A5", "B3:C4", "D3:D4", "B5:C5", "A7:D7"))
    assert found == [["C", "Q1", "A1"], ["C", "Q2", "A2"], ["", "Q3", "A3"]]
    assert "A7:D7 are merged across several fields" in problem


def test_a_formula_that_was_never_computed_is_no_empty_cell():
    path = saved([["context", "prompt", "completion"], ["=B2&C2", "Q", "A"]])
    assert "cell A2 has a formula whose value is not saved" in read(path)[0]
    assert read(path, edition=3) == [["", "Q", "A"]]
