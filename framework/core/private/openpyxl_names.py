"""The private names of openpyxl. Its public reader fills in every missing row and column, however many there are."""

from collections.abc import Iterator
from typing import IO, Any, TypeAlias
from xml.etree.ElementTree import Element

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

Sheet: TypeAlias = ReadOnlyWorksheet


class _Parser(WorkSheetParser):
    """Gives a formula whose value was never saved the data type "f", where openpyxl's gives an empty cell."""

    def parse_cell(self, element: Element) -> dict[str, Any]:
        cell = super().parse_cell(element)
        is_unsaved = cell["value"] is None and cell["data_type"] == "n" and element.find(FORMULA_TAG) is not None
        return cell | {"value": "=", "data_type": "f"} if is_unsaved else cell


def open_xml(sheet: Sheet) -> IO[bytes]:
    """Open the part of the workbook that stores the sheet."""
    return sheet._get_source()


def stored_rows(sheet: Sheet) -> Iterator[tuple[int, list[ReadOnlyCell]]]:
    """Yield the number of each row that the file stores, and those of its cells that have a value."""
    book = sheet.parent
    with open_xml(sheet) as source:
        parser = _Parser(
            source,
            sheet._shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        )
        for number, cells in parser.parse():
            yield number, [ReadOnlyCell(sheet, **cell) for cell in cells if cell["value"] is not None]
