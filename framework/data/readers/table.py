"""Reads CSV and TSV as people save them. Every cell stays text, but for one that holds messages."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from framework.core.console import say
from framework.core.errors import DataError
from framework.core.limits import MAX_CHARACTERS
from framework.data.layouts.dialogue import read_cell
from framework.data.readers.row import FieldNames, Row, TextFile, bounded_lines, plain_name

MAX_TITLE_LINES = 10
_DELIMITERS = "\t;,|"
_NO_DELIMITER = "\x1f"
_QUOTE_IT = 'Put a cell that holds quotes or delimiters in double quotes, and write " inside it as "".'


@dataclass(frozen=True)
class Table:
    delimiter: str
    header: list[str]
    skipped: int
    """The lines before the first row, blank ones aside."""
    spaced: bool = False
    """Whether a space follows each delimiter, and is no part of the cell."""


def find_table(path: TextFile, head: Sequence[str], names: FieldNames) -> Table | None:
    """The table that a file's first filled lines, `head`, begin: by its header, or else by the columns' positions."""
    found = []
    for delimiter in _DELIMITERS:
        above = 0  # The most filled cells in any line so far. A title has fewer than the header.
        for index, line in enumerate(head[: MAX_TITLE_LINES + 1]):
            cells = _trimmed(next(iter(_loose_records([line], delimiter)), []))
            known = sum(map(names.is_known, cells))
            if known and (index == 0 or (known > 1 and above < sum(map(bool, cells)))):
                found.append(((known, -index, len(cells)), delimiter, cells, index))
            above = max(above, 1 if index == 0 and not line.rstrip().endswith(delimiter) else sum(map(bool, cells)))
    if found:
        (known, _, _), delimiter, header, index = max(found, key=lambda candidate: candidate[0])
        # With positions given, one cell that happens to read "text" does not make a row a header.
        if not names.positions or known >= min(2, len(header)):
            _check_header(path, header, names)
            if index:
                say(f"{path}: the table begins after {head[index - 1].strip()[:60]!r}, which is taken for its title.")
            return Table(
                delimiter if len(header) > 1 else _NO_DELIMITER,
                header,
                index + 1,
                _is_spaced(head[index : index + 1], delimiter),
            )
    return _headerless(path, head, names.positions) if names.positions else None


def _is_spaced(lines: Sequence[str], delimiter: str) -> bool:
    return all(0 < line.count(delimiter) == line.count(f"{delimiter} ") for line in lines)


def _check_header(path: TextFile, header: Sequence[str], names: FieldNames) -> None:
    plain = [plain_name(name) for name in header if names.is_known(name)]
    if repeated := [name for name in plain if plain.count(name) > 1]:
        raise DataError(f"{path}: the header has the column '{repeated[0]}' twice. Rename one.")


def _headerless(path: TextFile, head: Sequence[str], positions: Mapping[str, int]) -> Table:
    def fit(delimiter: str) -> tuple[bool, int, int]:
        widths = [len(cells) for cells in _loose_records(head, delimiter)] or [0]
        usual = max(widths, key=widths.count)
        return usual > max(positions.values()), widths.count(usual), usual

    # Of delimiters that fit equally, the first is the least likely to occur in text.
    delimiter = max(_DELIMITERS, key=lambda delimiter: fit(delimiter)[:2])
    is_wide_enough, _, width = fit(delimiter)
    if not is_wide_enough:
        ours = max(positions, key=lambda name: positions[name])
        most = max(fit(delimiter)[2] for delimiter in _DELIMITERS)
        raise DataError(
            f"dataset.columns.{ours}: {path} has {most} columns, so none is number {positions[ours]}. Count from 0."
        )
    return Table(
        delimiter if width > 1 else _NO_DELIMITER, list(map(str, range(width))), 0, _is_spaced(head, delimiter)
    )


def read_table(path: TextFile, table: Table) -> Iterator[Row]:
    width = len(table.header)
    for line, cells in _records(path, table, quoted=not _is_literal_tsv(path, table)):
        place = f"{path}, line {line}"
        if isinstance(cells, csv.Error):
            yield Row(place, None, f"its quotes do not match ({cells}). {_QUOTE_IT}")
        elif len(cells) < width or len(_trimmed(cells)) > width:
            yield Row(place, None, f"it has {len(cells)} cells, and the table {width} columns. {_QUOTE_IT}")
        # Files joined with `cat` repeat their header.
        elif not (table.skipped and width > 1 and all(map(_same_name, cells, table.header))):
            yield Row(place, dict(zip(table.header, map(_messages_or_text, cells), strict=False)))


def _messages_or_text(cell: str) -> Any:
    listed = read_cell(cell) if cell.startswith("[{") else None
    has_roles = isinstance(listed, list) and all(isinstance(m, dict) and m.keys() & {"role", "from"} for m in listed)
    return listed if has_roles else cell


def _same_name(cell: str, name: str) -> bool:
    return cell.strip('\ufeff" ') == name.strip()


def _records(path: TextFile, table: Table, quoted: bool) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each record that is not blank, with the line on which it begins."""
    with path.open() as file:
        offset = skipped = 0
        while skipped < table.skipped:
            offset, skipped = offset + 1, skipped + bool(file.readline().strip())
        reader = _reader(
            bounded_lines(file),
            table.delimiter,
            strict=True,
            skipinitialspace=table.spaced,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        )
        while True:
            line = offset + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if offset + reader.line_num > line:  # It has swallowed the rows after it, so it cannot be skipped.
                    raise DataError(f"{path}, line {line}: a quote opens here and is not closed. {_QUOTE_IT}") from None
                yield line, error
            else:
                if _trimmed(cells):
                    yield line, cells


def _is_literal_tsv(path: TextFile, table: Table) -> bool:
    """Many programs write TSV without quoting. It shows in lines that are all whole, but not when read as quoted."""
    if table.delimiter != "\t":
        return False
    width, lines = len(table.header), 0
    for _, cells in _records(path, table, quoted=False):
        if isinstance(cells, csv.Error) or len(cells) < width or len(_trimmed(cells)) > width:
            return False
        lines += 1
    try:
        records = _records(path, table, quoted=True)
        return lines != sum(not isinstance(cells, csv.Error) and len(cells) >= width for _, cells in records)
    except DataError:
        return True


def _loose_records(lines: Iterable[str], delimiter: str) -> Iterator[list[str]]:
    return _reader(lines, delimiter, skipinitialspace=True)


def _reader(lines: Iterable[str], delimiter: str, **dialect: Any) -> Any:
    csv.field_size_limit(
        max(csv.field_size_limit(), MAX_CHARACTERS + 2)
    )  # The default is 128 kB, less than a long document.
    return csv.reader(lines, delimiter=delimiter, **dialect)


def _trimmed(cells: list[str]) -> list[str]:
    """Spreadsheets add empty cells at the end of a line."""
    return list(itertools.dropwhile(lambda cell: not cell.strip(), reversed(cells)))[::-1]
