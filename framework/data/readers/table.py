"""Reads CSV and TSV files as people save them. Every cell stays text, unless it holds a list of messages."""

import csv
import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from framework.core import DataError, say
from framework.core.limits import MAX_CHARACTERS, MAX_COLUMNS, MAX_VALUES, TOO_LONG, TOO_MANY, TOO_MANY_LINES
from framework.data.layouts.values import read_cell
from framework.data.readers.bounds import bounded_lines
from framework.data.readers.row import DataFile, FieldNames, Row, normalize_name

MAX_TITLE_LINES = 10
# Of delimiters that fit equally well, the first is taken, since it is the least likely to occur in text.
_DELIMITERS = "\t;,|"
# A table of one column gets a delimiter that text does not contain, so that its commas stay text.
_NO_DELIMITER = "\x1f"
_QUOTING_ADVICE = 'Put a cell that holds quotes or delimiters in double quotes, and write " inside it as "".'
TOO_WIDE = f"it has over {MAX_COLUMNS:,} columns, which is the limit. Keep those that hold the rows' fields."


@dataclass(frozen=True)
class TableFormat:
    """How the lines of a table split into rows.

    Attributes:
        header: The names of the columns. In a table without a header they are "0", "1" and so on.
        skipped_lines: The number of non-blank lines before the first row: any title, and the header.
        has_space_after_delimiter: Whether a space follows each delimiter, and so is no part of the cell.
    """

    delimiter: str
    header: list[str]
    skipped_lines: int
    has_space_after_delimiter: bool = False


class _Header(NamedTuple):
    line_index: int
    delimiter: str
    cells: list[str]
    known_fields: int


def find_table(file: DataFile, head: Sequence[str], names: FieldNames) -> TableFormat | None:
    """Detect a table by its header, or else by the column numbers in `names`. Return None if there is neither.

    Args:
        file: The file, for messages.
        head: Its first non-blank lines.
        names: The fields to expect.
    """
    header = _find_header(head, names)
    # With column numbers given, one cell that happens to read "text" does not make a row a header.
    if names.positions and (header is None or header.known_fields < min(2, len(header.cells))):
        return _headerless_format(file, head, names)
    if header is None or (names.prefers_prose and file.suffix in (".txt", ".text") and _is_prose(header, head)):
        return None
    refuse_repeated_columns(file, header.cells, names)
    if header.line_index > 0:
        title = head[header.line_index - 1].strip()[:60]
        say(f"{file}: the table begins after {title!r}, which is taken for its title.")
    return TableFormat(
        header.delimiter if len(header.cells) > 1 else _NO_DELIMITER,
        header.cells,
        header.line_index + 1,
        _has_space_after([head[header.line_index]], header.delimiter),
    )


def _find_header(head: Sequence[str], names: FieldNames) -> _Header | None:
    """Return the line with the most known fields. Of equals, the earliest wins, and then the one with most cells."""
    candidates = []
    for delimiter in _DELIMITERS:
        widest_above = 0  # The most filled cells in any earlier line. A title has fewer than the header.
        for index, line in enumerate(head[: MAX_TITLE_LINES + 1]):
            cells = _trim_end(next(_csv_reader([line], delimiter), [])[: MAX_COLUMNS + 1])
            known_fields = names.count_known(cells)
            filled = sum(cell != "" for cell in cells)
            # A header under a title needs more evidence than one in the first line.
            follows_title = known_fields > 1 and filled > widest_above
            if follows_title or (index == 0 and known_fields > 0):
                candidates.append(_Header(index, delimiter, cells, known_fields))
            if index == 0 and not line.rstrip().endswith(delimiter):
                filled = 1  # A title may have commas in its text. Only a spreadsheet's padding shows real cells.
            widest_above = max(widest_above, filled)
    return max(candidates, key=lambda line: (line.known_fields, -line.line_index, len(line.cells)), default=None)


def _is_prose(header: _Header, head: Sequence[str]) -> bool:
    """Tell "Shipping, content, and returns" from a header."""
    has_phrase = any(" " in cell.strip() for cell in header.cells)
    return header.known_fields == 1 and has_phrase and _has_space_after(head[:1], header.delimiter)


def _has_space_after(lines: Sequence[str], delimiter: str) -> bool:
    return all(0 < line.count(delimiter) == line.count(f"{delimiter} ") for line in lines)


def refuse_repeated_columns(file: DataFile, header: Sequence[str], names: FieldNames) -> None:
    """Raise `DataError` if a header names a field twice, since one of the two columns would be lost."""
    known = Counter(normalize_name(name) for name in header if names.is_known(name))
    if repeated := [name for name, count in known.items() if count > 1]:
        raise DataError(f"{file}: the header has the column '{repeated[0]}' twice. Rename one.")


def field_names(file: DataFile, header: Iterable[str]) -> list[str]:
    """Return a name for each column. One that repeats gets a number, as in "note (2)", so that no cell is lost."""
    counts: Counter[str] = Counter()
    names = []
    for name in header:
        counts[name] += 1
        names.append(f"{name} ({counts[name]})" if name and counts[name] > 1 and file.reads_hidden_cells else name)
    return names


def _headerless_format(file: DataFile, head: Sequence[str], names: FieldNames) -> TableFormat:
    """Choose the delimiter that gives enough columns, and gives the most lines the same number of them."""
    widths = {delimiter: [len(cells) for cells in _csv_reader(head, delimiter)] or [0] for delimiter in _DELIMITERS}
    usual_width = {delimiter: statistics.mode(widths[delimiter]) for delimiter in _DELIMITERS}
    last_field, last_column = max(names.positions.items(), key=lambda item: item[1])
    wide_enough = [delimiter for delimiter in _DELIMITERS if usual_width[delimiter] > last_column]
    if not wide_enough:
        raise DataError(
            f"{names.setting.name}.{last_field}: {file} has {max(usual_width.values())} columns, so none is number "
            f"{last_column}. Count from 0."
        )
    delimiter = max(wide_enough, key=lambda delimiter: widths[delimiter].count(usual_width[delimiter]))
    header = [str(number) for number in range(min(usual_width[delimiter], MAX_COLUMNS + 1))]
    return TableFormat(delimiter if len(header) > 1 else _NO_DELIMITER, header, 0, _has_space_after(head, delimiter))


def read_table(file: DataFile, table: TableFormat) -> Iterator[Row]:
    """Yield the rows of a table. A malformed line becomes a row with a `problem`."""
    width = len(table.header)
    if width > MAX_COLUMNS:
        raise DataError(f"{file}: {TOO_WIDE}")
    names = field_names(file, table.header)
    for line, cells in _records(file, table, quoted=not _is_unquoted_tsv(file, table)):
        place = f"{file}, line {line}"
        if isinstance(cells, csv.Error):
            yield Row(place, None, f"its quotes do not match ({cells}). {_QUOTING_ADVICE}")
        elif cells is None:
            yield Row(place, None, TOO_LONG)
        elif not _has_width(cells, width):
            yield Row(place, None, f"it has {len(cells)} cells, and the table {width} columns. {_QUOTING_ADVICE}")
        elif not _repeats_header(cells, table):
            yield Row(place, dict(zip(names, map(messages_or_text, cells), strict=False)))


def _has_width(cells: list[str], width: int) -> bool:
    return len(_trim_end(cells)) <= width <= len(cells)


def _repeats_header(cells: list[str], table: TableFormat) -> bool:
    # Files joined with `cat` repeat their header. In a table of one column, such a line may as well be data.
    may_repeat = table.skipped_lines > 0 and len(table.header) != 1
    return may_repeat and all(
        cell.strip('\ufeff" ') == name.strip() for cell, name in zip(cells, table.header, strict=False)
    )


def messages_or_text(cell: str) -> object:
    """Return the messages that a cell holds as JSON, or else the cell."""
    items = read_cell(cell) if cell.startswith("[{") else None
    if isinstance(items, list) and all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items):
        return items
    return cell


class _RecordLines:
    """Gives the CSV parser a table's lines, and keeps a record that spans many of them within the limits of a row.

    Attributes:
        start: The line on which the record that is being read begins.
        last: The line that was given last.
        characters: The size of the record so far.
    """

    def __init__(self, lines: Iterator[str], file: DataFile, table: TableFormat) -> None:
        self.file = file
        self.delimiter = table.delimiter
        self.lines = enumerate(lines, 1)
        filled_lines = (number for number, content in self.lines if content.strip())
        self.last = max(itertools.islice(filled_lines, table.skipped_lines), default=0)  # This reads past the header.
        self.begin_record()

    def begin_record(self) -> None:
        self.start = self.last + 1
        self.characters = 0
        self.delimiters = 0

    def __iter__(self) -> Iterator[str]:
        for number, line in self.lines:
            self.last = number
            self.characters += len(line)
            if number > self.start and (self.is_too_long or number - self.start >= MAX_VALUES):
                problem = TOO_LONG if self.is_too_long else TOO_MANY_LINES
                raise DataError(f"{self.file}, line {self.start}: a quote opens here and is not closed, or {problem}")
            self.delimiters += line.count(self.delimiter)
            if self.delimiters > MAX_VALUES:
                raise DataError(f"{self.file}, line {self.start}: {TOO_MANY}")
            yield "\n" if self.is_too_long else line

    @property
    def is_too_long(self) -> bool:
        return self.characters > MAX_CHARACTERS + 1


def _records(file: DataFile, table: TableFormat, quoted: bool) -> Iterator[tuple[int, list[str] | csv.Error | None]]:
    """Yield the line on which each non-blank record begins, with its cells, its error, or None if it is too long."""
    with file.open() as text:
        lines = _RecordLines(bounded_lines(text, file), file, table)
        reader = _csv_reader(
            lines, table.delimiter, strict=True, skips_space=table.has_space_after_delimiter, quoted=quoted
        )
        while True:
            lines.begin_record()
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if lines.last > lines.start:  # It has swallowed the rows after it, so it cannot be skipped.
                    raise DataError(
                        f"{file}, line {lines.start}: a quote opens here and is not closed. {_QUOTING_ADVICE}"
                    ) from None
                yield lines.start, error
            else:
                if lines.is_too_long:
                    yield lines.start, None
                elif _trim_end(cells):
                    yield lines.start, cells


def _is_unquoted_tsv(file: DataFile, table: TableFormat) -> bool:
    """Return whether the file is TSV in which quotes are plain text, as many programs write it.

    It is if every line is a complete row when quotes are ignored, but not when they are interpreted.
    """
    if table.delimiter != "\t":
        return False
    width = len(table.header)
    unquoted_rows = 0
    for _, cells in _records(file, table, quoted=False):
        if cells is None:  # It is too long to show anything.
            continue
        if isinstance(cells, csv.Error) or not _has_width(cells, width):
            return False
        unquoted_rows += 1
    try:
        records = _records(file, table, quoted=True)
        quoted_rows = sum(isinstance(cells, list) and len(cells) >= width for _, cells in records)
    except DataError:
        return True
    return quoted_rows != unquoted_rows


def _csv_reader(
    lines: Iterable[str], delimiter: str, strict: bool = False, skips_space: bool = True, quoted: bool = True
) -> Any:
    # The default limit is 128 kB, which is less than a long document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS + 2))
    return csv.reader(
        lines,
        delimiter=delimiter,
        strict=strict,
        skipinitialspace=skips_space,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )


def _trim_end(cells: list[str]) -> list[str]:
    end = len(cells)
    while end > 0 and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
