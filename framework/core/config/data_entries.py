"""What a config names as its data: files, patterns and hub data sets."""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from os import PathLike
from pathlib import Path
from typing import Any

from framework.core.config.checker import Checker, Name, Positive
from framework.core.config.schema import Hub
from framework.core.errors import DataError, suggest
from framework.core.files import COMPRESSION_SUFFIXES

SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".txt", *COMPRESSION_SUFFIXES)


@dataclass(frozen=True)
class DataEntry:
    """One item of `dataset.train` or of a validation set. A bare name stands for `name_or_path`."""

    name_or_path: Name
    weight: Positive = 1.0
    """How many times each of its rows is seen in an epoch."""
    encoding: Name | None = None
    subset: Name | None = None
    split: Name | None = None
    revision: Name | None = None
    hub: Hub = "auto"

    @property
    def is_on_hub(self) -> bool:
        """An id has one slash and no extension, and its first part is no folder here."""
        path = Path(self.name_or_path)
        looks_so = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.name_or_path) and path.suffix.lower() not in SUFFIXES
        is_said = self.subset or self.split or self.revision or self.hub != "auto"
        return bool(is_said or (looks_so and not path.parent.exists()))


def is_entry(given: Any) -> bool:
    return isinstance(given, str | PathLike) or (isinstance(given, Mapping) and "name_or_path" in given)


def entries_of(given: Any, key: str) -> list[DataEntry] | None:
    """None if `given` holds the rows themselves."""
    listed = [given] if is_entry(given) else given
    if not isinstance(listed, list | tuple) or not listed or not all(map(is_entry, listed)):
        return None
    checker = Checker()
    sections = [item if isinstance(item, Mapping) else {"name_or_path": str(item)} for item in listed]
    checked = [checker.section(DataEntry, section, key) for section in sections]
    checker.finish()
    return [DataEntry(**{field.name: section[field.name] for field in fields(DataEntry)}) for section in checked]


def find_files(source: str | PathLike[str] | Sequence[str]) -> list[Path]:
    """The files of a path, a glob, or a list of them."""
    files = []
    for pattern in [source] if isinstance(source, str | PathLike) else source:
        path = Path(pattern).expanduser()
        if path.is_dir():
            raise DataError(f"'{pattern}' is a folder. Name a file in it, or a pattern such as '{path / '*.jsonl'}'.")
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        matches = [match for match in matches if match.is_file()]
        if not matches:
            beside = [file.name for file in path.parent.glob("*") if file.suffix in SUFFIXES][:20]
            hint = suggest(path.name, beside) if beside else f"Relative paths start from {Path.cwd()}."
            raise DataError(f"no file matches '{pattern}'. {hint}")
        files += matches
    return files
