"""Reads what a config names as its data: files, glob patterns and data sets on a hub."""

import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Literal

from framework.config.beir_folder import BeirFiles, beir_files, is_beir_folder
from framework.config.checker import Checker, Count, Name, Positive
from framework.core import DataError, suggest
from framework.core.files import COMPRESSION_SUFFIXES, read_json_file
from framework.core.hub import Hub

# The extensions that mark a name as a data file's, and not a hub id.
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".txt", *COMPRESSION_SUFFIXES)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MAX_FILES_SUGGESTED = 20
# The library `datasets` writes the first into the folder of one split, and the second into that of several.
_SAVED_STATE = "state.json"
_SAVED_SPLITS = "dataset_dict.json"


@dataclass(frozen=True)
class DataEntry:
    """One item of `dataset.train` or of a validation set. A bare name stands for `name_or_path`."""

    name_or_path: Name
    """A file, a glob pattern, a folder in BEIR's form or from `save_to_disk`, or the id of a data set on a hub."""
    weight: Positive = 1.0
    """How many times each of its rows is seen in an epoch."""
    max_rows: Count | None = None
    """Uses only this many usable rows, chosen as `dataset.sample` says. Each file of a pattern gives this many."""
    encoding: Name | None = None
    """The encoding of its files, in place of `dataset.encoding`."""
    sample_by: Literal["line", "paragraph", "document"] | None = None
    """Reads its files as plain text, with a row for each line, each paragraph, or each whole file."""
    sheet: Name | None = None
    """The sheet of its Excel workbooks to read."""
    subset: Name | None = None
    """The subset of a hub's data set."""
    split: Name | None = None
    """The split of a hub's data set or a folder. Training defaults to `train`, and a validation set must name one."""
    revision: Name | None = None
    """The branch, tag or commit of a hub's data set."""
    hub: Hub = "auto"
    """The hub to ask. `auto` is that of `ESPALIER_HUB`, or else Hugging Face."""

    @property
    def is_on_hub(self) -> bool:
        """Whether the entry names a hub's data set, by an option that only those have or by the look of its name.

        An id has one slash and no data file's extension, and its first part is not a local folder.
        """
        if self.is_beir or _is_saved_dataset(Path(self.name_or_path).expanduser()):
            return False
        if self.subset or self.split or self.revision or self.hub != "auto":
            return True
        path = Path(self.name_or_path)
        looks_like_id = bool(_HUB_ID.fullmatch(self.name_or_path)) and path.suffix.lower() not in SUFFIXES
        return looks_like_id and not path.parent.exists()

    @property
    def is_beir(self) -> bool:
        """Whether the entry names a folder with BEIR's corpus, queries and judgments."""
        return is_beir_folder(Path(self.name_or_path).expanduser())

    def beir_files(self, key: str) -> BeirFiles:
        """Return the files of an entry that `is_beir`. `key` is the config key of its data set."""
        return beir_files(Path(self.name_or_path).expanduser(), self._split_for(key))

    def _split_for(self, key: str) -> str | None:
        return self.split or ("train" if key == "dataset.train" else None)

    def files(self, key: str) -> list[Path]:
        """Return the files of an entry that is not on a hub. `key` is the config key of its data set."""
        path = Path(self.name_or_path).expanduser()
        if self.is_beir:
            return list(self.beir_files(key))
        if not (path / _SAVED_SPLITS).is_file():
            if self.split:
                raise DataError(f"'{self.name_or_path}' holds one split only. Remove 'split' from its entry.")
            return find_files(self.name_or_path)
        splits = read_json_file(path / _SAVED_SPLITS)["splits"]
        split = self._split_for(key)
        if split is None or split not in splits:
            raise DataError(
                f"'{self.name_or_path}' has the splits {', '.join(splits)}. Name one in its entry's 'split'."
            )
        return find_files(path / split)


def is_entry(given: object) -> bool:
    """Return whether `given` is one data entry: a name, a path, or a mapping with `name_or_path`."""
    return isinstance(given, str | PathLike) or (isinstance(given, Mapping) and "name_or_path" in given)


def entries_of(given: object, key: str) -> list[DataEntry] | None:
    """Return the checked entries of the data set at the dotted `key`, or None if `given` holds the rows themselves."""
    items = [given] if is_entry(given) else given
    if not isinstance(items, list | tuple) or not items or not all(map(is_entry, items)):
        return None
    checker = Checker()
    sections = [item if isinstance(item, Mapping) else {"name_or_path": str(item)} for item in items]
    checked = [checker.section(DataEntry, section, key) for section in sections]
    checker.finish()
    return [DataEntry(**section) for section in checked]


def find_files(source: str | PathLike[str] | Sequence[str]) -> list[Path]:
    """Return the files of a path, a glob pattern, or a list of them. Each must match at least one file."""
    patterns = [source] if isinstance(source, str | PathLike) else source
    return [file for pattern in patterns for file in _matching_files(pattern)]


def _is_saved_dataset(path: Path) -> bool:
    return (path / _SAVED_SPLITS).is_file() or ((path / _SAVED_STATE).is_file() and any(path.glob("*.arrow")))


def _matching_files(pattern: str | PathLike[str]) -> list[Path]:
    path = Path(pattern).expanduser()
    if (path / _SAVED_SPLITS).is_file():
        raise DataError(f"'{pattern}' holds several splits. Name the folder of one, such as '{path / 'train'}'.")
    if _is_saved_dataset(path):
        return [path / file["filename"] for file in read_json_file(path / _SAVED_STATE)["_data_files"]]
    if path.is_dir():
        raise DataError(f"'{pattern}' is a folder. Name a file in it, or a pattern such as '{path / '*.jsonl'}'.")
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    files = [match for match in matches if match.is_file()]
    if not files:
        neighbours = [file.name for file in path.parent.glob("*") if file.suffix in SUFFIXES][:_MAX_FILES_SUGGESTED]
        hint = suggest(path.name, neighbours) if neighbours else f"Relative paths start from {Path.cwd()}."
        raise DataError(f"no file matches '{pattern}'. {hint}")
    return files
