"""Finds the files of a BEIR folder: `corpus.jsonl`, `queries.jsonl`, and `qrels/` with a file for each split."""

from pathlib import Path
from typing import NamedTuple

from framework.core import DataError

_QRELS = "qrels"


class BeirFiles(NamedTuple):
    """The files of one split."""

    corpus: Path
    queries: Path
    qrels: Path


def is_beir_folder(path: Path) -> bool:
    """Return whether the path is a folder with judgments of relevance."""
    return (path / _QRELS).is_dir()


def beir_files(folder: Path, split: str | None, setting: str = "its entry's 'split'") -> BeirFiles:
    """Return the files of a split, which may have any format. `setting` is where messages say to name the split."""
    splits = sorted({_stem(file) for file in (folder / _QRELS).iterdir() if file.is_file()} - {""})
    if split is None or split not in splits:
        raise DataError(f"'{folder}' has the splits {', '.join(splits) or '(none)'}. Name one in {setting}.")
    return BeirFiles(_only_file(folder, "corpus"), _only_file(folder, "queries"), _only_file(folder / _QRELS, split))


def _stem(file: Path) -> str:
    return file.name.partition(".")[0]


def _only_file(folder: Path, stem: str) -> Path:
    files = sorted(file for file in folder.iterdir() if _stem(file) == stem and file.is_file())
    if not files:
        raise DataError(f"'{folder}' has '{_QRELS}' as BEIR's folders do, and no '{stem}.jsonl'. Put that there too.")
    if len(files) > 1:
        raise DataError(f"'{folder}' has both '{files[0].name}' and '{files[1].name}'. Keep one of them there.")
    return files[0]
