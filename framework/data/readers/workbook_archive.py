"""Opens an Excel workbook so that none of its XML can fill the memory."""

import re
import warnings
import zipfile
from typing import IO, TYPE_CHECKING, Literal

from framework.core import DataError
from framework.core.limits import MAX_ROW_BYTES, MAX_VALUES, TOO_COMPRESSED, expands_too_much
from framework.data.readers.row import DataFile

if TYPE_CHECKING:
    from openpyxl import Workbook

# openpyxl holds a sheet's row, or a text that cells share, in memory at a time, and any other part whole.
_RECORD_START = re.compile(rb"<(?:\w{1,32}:)?(?:row|si)[\s>/]")
_SCANNED_AT_ONCE = 2**16


class _BoundedArchive(zipfile.ZipFile):
    """Checks each part before it is first read. Parts that are not read, such as pictures, may have any size."""

    def __init__(self, stream: IO[bytes], file: DataFile) -> None:
        super().__init__(stream)
        self._file = file
        self._checked: set[str] = set()
        self._expanded = 0

    def open(
        self,
        name: str | zipfile.ZipInfo,
        mode: Literal["r", "w"] = "r",
        pwd: bytes | None = None,
        *,
        force_zip64: bool = False,
    ) -> IO[bytes]:
        part = name if isinstance(name, zipfile.ZipInfo) else self.getinfo(name)
        if part.filename not in self._checked:
            self._check(part)
            self._checked.add(part.filename)
        return super().open(part, mode, pwd, force_zip64=force_zip64)

    def _check(self, part: zipfile.ZipInfo) -> None:
        self._expanded += part.file_size  # `zipfile` reads no more than a part declares.
        if expands_too_much(self._file.path.stat().st_size, self._expanded):
            raise DataError(f"{self._file}: {TOO_COMPRESSED} If its content is meant, save the rows as CSV.")
        size = 0
        tags = 0
        with super().open(part) as stream:
            while block := stream.read(_SCANNED_AT_ONCE):
                if _RECORD_START.search(block):
                    size = 0
                    tags = 0
                size += len(block)
                tags += block.count(b"<")
                if size > MAX_ROW_BYTES or tags > MAX_VALUES:
                    raise DataError(
                        f"{self._file}: a row, a cell or a list of formats in {part.filename} has over "
                        f"{MAX_ROW_BYTES // 2**20} MiB or {MAX_VALUES:,} XML tags, which is the limit. Copy the rows "
                        "to a new workbook, and split any that is so large."
                    )


def load_workbook(stream: IO[bytes], file: DataFile) -> "Workbook":
    """Return the workbook in `stream`, whose sheets are read on demand. `file` names it in messages."""
    from openpyxl.reader.excel import ExcelReader

    reader = ExcelReader(stream, read_only=True, data_only=True, keep_links=False)
    reader.archive = _BoundedArchive(stream, file)
    with warnings.catch_warnings(action="ignore"):  # They are about styles and other things that are not read.
        reader.read()
    return reader.wb
