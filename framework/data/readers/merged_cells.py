"""Gives each row of a sheet the merged cells that it shows. A file stores such a value only in its first cell."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from framework.core.limits import MAX_COLUMNS

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell as Cell

    from framework.core.private.openpyxl_names import Sheet

_MERGE = re.compile(rb"""mergeCell\s+ref\s*=\s*["']([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})["']\s*/?>""")
_SCANNED_AT_ONCE = 2**20
_LONGEST_TAG = 256


class Merge(NamedTuple):
    """A range of merged cells. Its bounds count from 1 and are inclusive, and its `name` is one such as A2:A3."""

    top: int
    bottom: int
    left: int
    right: int
    name: str


def merged_ranges(sheet: "Sheet") -> Iterator[Merge]:
    """Yield a sheet's merged ranges. They are stored after its rows, which a search passes faster than a parser."""
    from openpyxl.utils import range_boundaries

    from framework.core.private.openpyxl_names import open_xml

    with open_xml(sheet) as stream:
        rest = b""
        while block := stream.read(_SCANNED_AT_ONCE):
            block = rest + block
            end = 0
            for found in _MERGE.finditer(block):
                left, top, right, bottom = range_boundaries(found[1].decode())
                yield Merge(top, bottom, left, min(right, MAX_COLUMNS), found[1].decode())
                end = found.end()
            rest = block[end:][-_LONGEST_TAG:]


class MergedCells:
    """Follows the merged ranges of a table while its rows are read from top to bottom.

    Args:
        merges: The sheet's ranges.
        columns: The numbers of the columns that the header names.
        header_row: The number of the header's row. A range that begins there or above is no data.
    """

    def __init__(self, merges: Iterable[Merge], columns: Collection[int], header_row: int) -> None:
        self._columns = columns
        self._waiting = sorted((merge for merge in merges if merge.top > header_row), reverse=True)
        self._covering: dict[int, Merge] = {}  # The latest range of each column.
        self._filled: dict[int, tuple[Merge, Cell]] = {}  # Those that show a value, by the column that gets it.

    def shown(self, number: int, cells: Sequence["Cell"]) -> tuple[dict[int, "Cell"], str | None]:
        """Return the cell that each column shows in the row `number`, and any reason why the row cannot be read.

        A row that has nothing of its own only makes the one above taller, and gets no cells.
        """
        stored = {cell.column: cell for cell in cells}
        problem = None
        has_own = False
        while self._waiting and self._waiting[-1].top <= number:
            merge = self._waiting.pop()
            span = range(merge.left, merge.right + 1)
            self._covering |= dict.fromkeys(span, merge)
            if merge.top == number and merge.left in stored:
                named = [column for column in span if column in self._columns]
                self._filled[named[0] if named else merge.left] = merge, stored[merge.left]
                has_own = True
        self._filled = {column: pair for column, pair in self._filled.items() if pair[0].bottom >= number}
        # LibreOffice keeps the values that a merge has hidden.
        shown = {column: cell for column, cell in stored.items() if not self._is_covered(number, column)}
        if not (shown or has_own):
            return {}, None
        for column, (merge, cell) in self._filled.items():
            shown[column] = cell
            if any(other in self._columns for other in range(column + 1, merge.right + 1)):
                problem = f"the cells {merge.name} are merged across several fields. Unmerge them, or remove the row."
        return dict(sorted(shown.items())), problem

    def _is_covered(self, number: int, column: int) -> bool:
        return column in self._covering and self._covering[column].bottom >= number
