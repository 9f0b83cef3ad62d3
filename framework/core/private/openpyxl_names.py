"""The private names of openpyxl. Its public reader fills in every missing row and column, however many there are."""

from collections.abc import Iterator
from typing import TypeAlias

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from openpyxl.worksheet._reader import WorkSheetParser

Sheet: TypeAlias = ReadOnlyWorksheet


def stored_rows(sheet: Sheet) -> Iterator[tuple[int, list[ReadOnlyCell]]]:
    """Yield the number of each row that the file stores, and those of its cells that have a value."""
    book = sheet.parent
    with sheet._get_source() as source:
        parser = WorkSheetParser(
            source,
            sheet._shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        )
        for number, cells in parser.parse():
            yield number, [ReadOnlyCell(sheet, **cell) for cell in cells if cell["value"] is not None]
