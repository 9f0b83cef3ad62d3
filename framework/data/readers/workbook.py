"""Reads a sheet of an Excel workbook, with each cell as the sheet shows it."""

import datetime
import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from framework.core import DataError, first_line, say, suggest
from framework.core.limits import MAX_COLUMNS, MAX_SHEET_ROWS, exceeded_limit
from framework.data.readers.merged_cells import MergedCells, merged_ranges
from framework.data.readers.row import DataFile, EmptyFile, FieldNames, Row, WrittenFloat, normalize_name
from framework.data.readers.table import (
    MAX_TITLE_LINES,
    TOO_WIDE,
    field_names,
    messages_or_text,
    refuse_repeated_columns,
)
from framework.data.readers.workbook_archive import load_workbook

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell as Cell

    from framework.core.private.openpyxl_names import Sheet

# The formats 000, 0.00 and 0.0%. A number in any other format is read as its value.
_NUMBER_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")
_IMAGE_COLUMNS = "image", "images"


class _Table(NamedTuple):
    sheet: "Sheet"
    header: dict[int, str]  # The names, by their columns' numbers from 1.
    header_row: int  # The number of the header's row, or 0 if there is none.


def is_workbook(file: DataFile) -> bool:
    """Return whether the file is in Excel's .xlsx format, whatever its name."""
    try:
        with zipfile.ZipFile(file.path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (OSError, zipfile.BadZipFile):
        return False


def read_workbook(file: DataFile, names: FieldNames) -> Iterator[Row]:
    """Yield the rows of the sheet that the file's entry names, or else of the one sheet that has a known header."""
    if not is_workbook(file):
        setting = f"{file.flag_prefix}sheet" if file.flag_prefix else "'sheet' from its entry"
        raise DataError(f"{file}: it is no .xlsx workbook, and so has no sheets. Remove {setting}.")
    try:
        with file.path.open("rb") as stream, closing(load_workbook(stream, file)) as book:
            table = _find_table(file, book, names)
            _refuse_placed_pictures(file, table, names)
            yield from _read_table(file, table)
    except (LookupError, RecursionError, SyntaxError, TypeError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{file}: the workbook is damaged ({first_line(error)}). Save it again.") from None


def _refuse_placed_pictures(file: DataFile, table: _Table, names: FieldNames) -> None:
    """Refuse pictures that lie over the cells of a column for images, since those cells read as empty."""
    of_images = {*_IMAGE_COLUMNS, *(normalize_name(names.columns.get(name, "")) for name in _IMAGE_COLUMNS)} - {""}
    if file.edition < 4 or of_images.isdisjoint(map(normalize_name, table.header.values())):
        return
    with zipfile.ZipFile(file.path) as archive:
        if any(name.startswith("xl/media/") for name in archive.namelist()):
            raise DataError(
                f"{file}: it has a column for images, and pictures placed in a sheet, which are not read. Save them as "
                "files, put their paths into that column, and remove them from the workbook."
            )


def _find_table(file: DataFile, book: "Workbook", names: FieldNames) -> _Table:
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if file.sheet is not None:
        if file.sheet not in book.sheetnames:
            raise DataError(f"{file}: it has no sheet '{file.sheet}'. {suggest(file.sheet, book.sheetnames)}")
        sheets = [book[file.sheet]]
    heads = [(sheet, list(itertools.islice(_filled_rows(file, sheet), MAX_TITLE_LINES + 1))) for sheet in sheets]
    if not any(head for _, head in heads):
        raise EmptyFile(f"{file}: the workbook is empty. It should hold a table with a header.")
    tables = list(filter(None, (_table_in(sheet, head, names) for sheet, head in heads if head)))
    if not tables:
        raise DataError(
            f"{file}: no sheet has a header with a known field. Map our fields to its columns, as in "
            f"{names.setting.written({'text': 'Body'})}, or name its columns in order: "
            f"{names.setting.written(['prompt', 'completion'])}."
        )
    if len(tables) > 1:
        titles = ", ".join(repr(table.sheet.title) for table in tables)
        fix = "Give an entry for each, with its name in 'sheet'."
        if file.flag_prefix:
            fix = f"Name one in {file.flag_prefix}sheet."
        raise DataError(f"{file}: the sheets {titles} all hold rows. {fix}")
    if file.sheet is None and sum(bool(head) for _, head in heads) > 1:
        say(f"{file}: only the sheet {tables[0].sheet.title!r} has a known header, and the others are not read.")
    refuse_repeated_columns(file, list(tables[0].header.values()), names)
    return tables[0]


def _table_in(sheet: "Sheet", head: list[tuple[int, list["Cell"]]], names: FieldNames) -> _Table | None:
    lines = [(number, {cell.column: text for cell in cells if (text := str(_value(cell)))}) for number, cells in head]
    number, header = max(lines, key=lambda line: names.count_known(list(line[1].values())))
    needed = 1 if number == lines[0][0] and not names.positions else min(2, len(header))
    if names.count_known(list(header.values())) >= needed:
        return _Table(sheet, header, number)
    columns = {column for _, cells in lines for column in cells} | {index + 1 for index in names.positions.values()}
    width = max(max(cells, default=0) for _, cells in lines)
    numbers = {column: str(column - 1) for column in sorted(columns) if column <= width}
    return _Table(sheet, numbers, header_row=0) if names.positions else None


def _filled_rows(file: DataFile, sheet: "Sheet") -> Iterator[tuple[int, list["Cell"]]]:
    from framework.core.private.openpyxl_names import stored_rows

    for count, (number, cells) in enumerate(stored_rows(sheet), 1):
        if max(count, number) > MAX_SHEET_ROWS:
            problem: str | None = f"a sheet may have {MAX_SHEET_ROWS:,} rows, as in Excel. Save the rows as CSV."
        elif any(cell.column > MAX_COLUMNS for cell in cells):
            problem = TOO_WIDE
        else:  # Its cells may all share one long text.
            problem = exceeded_limit([cell.value for cell in cells])
        if problem:
            raise DataError(f"{_place(file, sheet, number)}: {problem}")
        if not file.reads_hidden_cells:
            cells = [cell for cell in cells if cell.data_type != "f"]
        if any(str(cell.value).strip() for cell in cells):
            yield number, cells


def _place(file: DataFile, sheet: "Sheet", number: int) -> str:
    return f"{file}, sheet {sheet.title!r}, row {number}"


def _read_table(file: DataFile, table: _Table) -> Iterator[Row]:
    from openpyxl.utils import get_column_letter

    merges = merged_ranges(table.sheet) if file.reads_hidden_cells else ()
    names = dict(zip(table.header, field_names(file, table.header.values()), strict=True))
    merged = MergedCells(merges, table.header, table.header_row)
    for number, cells in _filled_rows(file, table.sheet):
        if number <= table.header_row:
            continue
        place = _place(file, table.sheet, number)
        shown, problem = merged.shown(number, cells)
        if not shown:
            continue
        if problem := problem or next(filter(None, map(_problem_of, shown.values())), None):
            yield Row(place, None, problem)
            continue
        fields: dict[str, object] = dict.fromkeys(names.values(), "")
        for column, cell in shown.items():
            if (value := _value(cell)) != "":
                fields[names.get(column) or f"column {get_column_letter(column)}"] = value
        yield Row(place, fields)


def _problem_of(cell: "Cell") -> str | None:
    if cell.data_type == "e":
        return f"cell {cell.coordinate} shows the error {cell.value}. Correct its formula."
    if cell.data_type == "f":
        return f"cell {cell.coordinate} has a formula whose value is not saved. Open the file in Excel, and save it."
    return None


def _value(cell: "Cell") -> object:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, str):
        return messages_or_text(unescape(value).replace("\r\n", "\n"))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    number = WrittenFloat(repr(value))
    number.text = f"{value:.15g}"  # Excel keeps no more digits, and shows 0.1 + 0.2 as 0.3.
    if form := _NUMBER_FORMAT.fullmatch(cell.number_format):
        _, decimals, percent = form.groups("")
        width = len(form[0].removesuffix("%"))
        number.text = f"{value * (100 if percent else 1):0{width}.{len(decimals)}f}{percent}"
    return number
