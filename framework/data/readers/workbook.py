"""Reads a sheet of an Excel workbook, with each cell as the sheet shows it."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from framework.core import DataError, first_line, say, suggest
from framework.data.readers.row import DataFile, EmptyFile, FieldNames, Row, WrittenFloat
from framework.data.readers.table import MAX_TITLE_LINES, messages_or_text, refuse_repeated_columns

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell import Cell
    from openpyxl.worksheet.worksheet import Worksheet

# The formats 000, 0.00 and 0.0%. A number in any other format is read as its value.
_NUMBER_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")


class _Table(NamedTuple):
    sheet: "Worksheet"
    header: list[str]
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
    import openpyxl

    if not is_workbook(file):
        raise DataError(f"{file}: its entry names a sheet, and it is no .xlsx workbook. Remove 'sheet'.")
    try:
        with file.path.open("rb") as stream:
            with warnings.catch_warnings(action="ignore"):  # They are about styles and other things that are not read.
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            with closing(book):
                yield from _read_table(file, _find_table(file, book, names))
    except (KeyError, SyntaxError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise DataError(f"{file}: the workbook is damaged ({first_line(error)}). Save it again.") from None


def _find_table(file: DataFile, book: "Workbook", names: FieldNames) -> _Table:
    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if file.sheet is not None:
        if file.sheet not in book.sheetnames:
            raise DataError(f"{file}: it has no sheet '{file.sheet}'. {suggest(file.sheet, book.sheetnames)}")
        sheets = [book[file.sheet]]
    heads = [(sheet, list(itertools.islice(_filled_rows(sheet), MAX_TITLE_LINES + 1))) for sheet in sheets]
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
        raise DataError(f"{file}: the sheets {titles} all hold rows. Give an entry for each, with its name in 'sheet'.")
    if file.sheet is None and sum(bool(head) for _, head in heads) > 1:
        say(f"{file}: only the sheet {tables[0].sheet.title!r} has a known header, and the others are not read.")
    refuse_repeated_columns(file, tables[0].header, names)
    return tables[0]


def _table_in(sheet: "Worksheet", head: list[tuple[int, list["Cell"]]], names: FieldNames) -> _Table | None:
    lines = [(number, [str(_value(cell)) for cell in cells]) for number, cells in head]
    number, header = max(lines, key=lambda line: names.count_known(line[1]))
    needed = 1 if number == lines[0][0] and not names.positions else min(2, sum(map(bool, header)))
    if names.count_known(header) >= needed:
        return _Table(sheet, header, number)
    numbers = [str(column) for column in range(max(len(cells) for _, cells in lines))]
    return _Table(sheet, numbers, header_row=0) if names.positions else None


def _filled_rows(sheet: "Worksheet") -> Iterator[tuple[int, list["Cell"]]]:
    sheet.reset_dimensions()  # Some programs state a size that leaves rows out.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if any(cell.value is not None and str(cell.value).strip() for cell in cells):
            yield number, list(cells)


def _read_table(file: DataFile, table: _Table) -> Iterator[Row]:
    from openpyxl.utils import get_column_letter

    for number, cells in _filled_rows(table.sheet):
        if number <= table.header_row:
            continue
        place = f"{file}, sheet {table.sheet.title!r}, row {number}"
        if broken := next((cell for cell in cells if cell.data_type == "e"), None):
            yield Row(place, None, f"cell {broken.coordinate} shows the error {broken.value}. Correct its formula.")
            continue
        named = enumerate(itertools.zip_longest(table.header, map(_value, cells), fillvalue=""), 1)
        fields = {
            name or f"column {get_column_letter(column)}": value
            for column, (name, value) in named
            if name or value != ""
        }
        yield Row(place, fields)


def _value(cell: "Cell") -> object:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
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
