"""The part of the upgrade that gives an earlier release's work folder the records of its files.

Those releases kept none, so a file is told by its name and its content. A doubtful one is left to the user.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from framework.config.modelscope_keys import CONFIGURATION
from framework.core import UserError
from framework.core.files import read_json_file
from framework.core.log import PROMPTS, SERVED_WEIGHTS, TRACKED_RUNS, read_json_lines
from framework.core.model_files import is_document, is_loaded
from framework.core.owned import RECORD, Record, files_in, stamp
from framework.run.layout import CONFIG, DROPPED, EXPORTS, IDENTITY, LOG, OUTPUT, OUTPUT_BEST, STEP_FILE, is_log

_CHECKPOINT_FILE = re.compile(r"state\.json|(model|optimizer)(-\d+)?\.safetensors")
# What each line of predictions has, and each line of rollouts.
_STEP_FIELDS = {"prediction", "target"}, {"completion_ids", "advantage"}
# The whole of a model card, as those releases wrote it.
_CARD = re.compile(
    r"---\nlibrary_name: .*\npipeline_tag: .*\ntags:\n- espalier\n- .*\n(base_model: .*\n)?---\n\n"
    r"# A (LoRA adapter for|fine-tune of) `.*`\n\n"
    r"Trained with Espalier \S+ The licences of that model and of the data apply\.\n\n"
    r"## Use\n\n```python\nfrom framework import pipeline\n\npipeline\(.*\n```\n\n"
    r"## Training\n\n(\|.*\|\n)+(\n## Validation\n\n(\|.*\|\n)+)?"
)


def missing_records(work_dir: Path) -> list[Record]:
    """Return the records that the folder's run lacks, and write nothing. The work folder's own comes last."""
    checkpoints = (path for path in work_dir.glob("checkpoints/step-*") if not (path / RECORD).exists())
    has_log = is_log(work_dir / LOG)
    records = [_checkpoint_record(path, has_log) for path in checkpoints]
    if not (work_dir / RECORD).exists() and (has_log or any(record.files for record in records)):
        records += [export_record(work_dir / name) for name in (OUTPUT, OUTPUT_BEST)]
        records += [_served_record(work_dir / SERVED_WEIGHTS), _own_record(work_dir)]
    return [record for record in records if record.files and not (record.folder / RECORD).exists()]


def export_record(folder: Path) -> Record:
    """Return the record of a run's export, which is empty if the folder holds none."""
    section = _read_object(folder / CONFIGURATION).get("espalier")
    if not isinstance(section, dict):
        return Record(folder)
    # These files were written last, so one that is newer has been edited since.
    written = max(path.stat().st_mtime_ns for path in folder.rglob(CONFIGURATION))
    files = {}
    for name in filter(lambda name: is_loaded(name) or is_document(name), files_in(folder)):
        path = folder / name
        if path.name == "README.md":
            is_ours = path.is_file() and bool(_CARD.fullmatch(path.read_text(encoding="utf-8", errors="replace")))
        else:
            is_ours = path.is_file()
        # No content has the stamp "edited", so that file is the model's and yet the user's.
        files[name] = [stamp(path) if is_ours and path.stat().st_mtime_ns <= written else "edited"]
    return Record(folder, files, {"step": section.get("step")})


def _checkpoint_record(folder: Path, is_in_a_run: bool) -> Record:
    state = _read_object(folder / "state.json")
    listed = state["files"] if "format_version" in state and isinstance(state.get("files"), dict) else {}
    if not ((is_in_a_run or listed) and re.fullmatch(r"step-\d{8,}", folder.name)):
        return Record(folder)
    return Record(folder, {name: [] for name in files_in(folder) if name in listed or _CHECKPOINT_FILE.fullmatch(name)})


def _served_record(folder: Path) -> Record:
    return Record(folder, {name: [] for name in files_in(folder) if is_loaded(name)})


def _own_record(work_dir: Path) -> Record:
    files = {name: [stamp(work_dir / name)] for name in _written_once(work_dir) if (work_dir / name).is_file()}
    appended = [LOG] if is_log(work_dir / LOG) else []
    appended += [TRACKED_RUNS] if (work_dir / TRACKED_RUNS).is_file() else []
    exports = {name: {"record": None} for name in (OUTPUT, OUTPUT_BEST)}  # `RunExports.settle` takes their stamps.
    return Record(work_dir, files | {name: [] for name in appended}, {EXPORTS: exports})


def _written_once(work_dir: Path) -> Iterator[str]:
    config = _read_object(work_dir / CONFIG)
    identity = _read_object(work_dir / IDENTITY)
    if "config" in identity:
        yield IDENTITY
    # Without an identity to compare it with, it is known by having every section, as few configs of users do.
    has_defaults = {"model", "dataset", "preprocessor", "train", "evaluation"} <= config.keys()
    if config == identity["config"] if "config" in identity else has_defaults:
        yield CONFIG
    yield from (PROMPTS, DROPPED)
    for path in work_dir.glob("*/*step-*.jsonl"):
        name = path.relative_to(work_dir).as_posix()
        fields = next(read_json_lines(path), {}).keys()
        if STEP_FILE.fullmatch(name) and any(fields >= expected for expected in _STEP_FIELDS):
            yield name


def _read_object(path: Path) -> dict[str, Any]:
    with suppress(UserError):
        if isinstance(content := read_json_file(path), dict):
            return content
    return {}
