"""The flags that say how a command reads a file of rows, and the check of the name under which it writes them."""

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from framework.config.data_entries import SUFFIXES
from framework.core import UserError

if TYPE_CHECKING:
    from framework.data.readers.row import DataFile

_OTHER_FORMATS = {*SUFFIXES, ".xls"} - {".jsonl", ".json", ".txt"}


def add_row_arguments(parser: argparse.ArgumentParser, file_flag: str = "--input", prefix: str = "--") -> None:
    """Add the flags `columns`, `encoding` and `sheet`, each after `prefix`, for the file that `file_flag` names."""
    parser.add_argument(f"{prefix}columns", type=_columns, metavar="JSON", help=f"as dataset.columns, for {file_flag}")
    parser.add_argument(f"{prefix}encoding", metavar="NAME", help=f"that of {file_flag}, if it is not Unicode")
    parser.add_argument(f"{prefix}sheet", metavar="NAME", help=f"the sheet to read, if {file_flag} is a workbook")


def row_file(arguments: argparse.Namespace, path: Path, prefix: str = "--") -> "DataFile":
    """Return the file with the options that `add_row_arguments` has added. Its errors name those flags."""
    from framework.data.readers.row import DataFile

    start = prefix.removeprefix("--").replace("-", "_")
    encoding = getattr(arguments, f"{start}encoding")
    return DataFile(path, encoding, sheet=getattr(arguments, f"{start}sheet"), flag_prefix=prefix)


def require_json_lines_name(output: Path | None) -> None:
    """Raise a UserError if the name of `--output` promises another format than JSON Lines."""
    if output and output.suffix.lower() in _OTHER_FORMATS:
        name = output.with_name(output.stem.removesuffix(".jsonl") + ".jsonl")
        raise UserError(
            f"--output: the rows are written as plain JSON Lines, not as {output.suffix}. Name it '{name}'."
        )


def _columns(text: str) -> dict[str, str | int]:
    """Parse what `dataset.columns` takes, as an argparse `type`. A list names the columns in their order."""
    with suppress(TypeError, ValueError):
        given = json.loads(text)
        columns = {name: at for at, name in enumerate(given) if name} if isinstance(given, list) else dict(given)
        if all(isinstance(name, str) and isinstance(column, str | int) for name, column in columns.items()):
            return columns
    raise argparse.ArgumentTypeError("""expected JSON such as '{"text": "body"}' or '["id", "text"]'""")
