"""Finds the data sets that a peer's job names, and which of their rows and columns the peer reads."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from framework.config.data_entries import SUFFIXES
from framework.config.parsing import read_mapping
from framework.convert.job import LLAMA_FACTORY, ONLINE_KINDS, SWIFT, TRL, Job
from framework.convert.launch import find_beside
from framework.convert.model import uses_modelscope
from framework.core import UserError, suggest
from framework.core.files import read_json_file

Entry = dict[str, Any]
# Our field for each of LLaMA-Factory's roles of a column.
_FIELDS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "kto_tag": "label",
    **{name: name for name in ("messages", "history", "system", "tools", "chosen", "rejected", "images")},
}
# The columns that it reads if a data set lists none. If it lists any, it reads only those.
_USUAL_COLUMNS = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output"},
    "sharegpt": {"messages": "conversations"},
}
_TRL_DIALOGUES = "prompt", "messages", "conversations", "tools", "chat_template_kwargs"
_TRL_TOKENS = "input_ids", "labels", "completion_mask", "assistant_masks", "seq_lengths"
_TRL_ANSWERS = "completion", "chosen", "rejected"
_MEDIA = "image", "images", "videos", "audios"
_KNOWN_TAGS = {
    "role",
    "from",
    "content",
    "value",
    "user",
    "human",
    "assistant",
    "gpt",
    "system",
    "observation",
    "function_call",
    "tool",
}
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_HUB_KEYS = {"huggingface": "hf_hub_url", "modelscope": "ms_hub_url"}


@dataclass(frozen=True)
class DataSet:
    """One of a job's data sets, as its peer reads it.

    Attributes:
        entry: Its item of `dataset.train`, without a limit on its rows.
        columns: The files' name for some of our fields.
        used: The columns that the peer reads, if it ignores the others.
        drawn: How many rows the peer draws at random, if not all. It repeats rows of a smaller set.
        first: How many of the first rows the peer then keeps, if not all.
    """

    entry: Entry
    columns: Mapping[str, str] = field(default_factory=dict)
    used: Collection[str] | None = None
    drawn: int | None = None
    first: int | None = None


def data_sets(job: Job) -> tuple[list[DataSet], list[DataSet]]:
    """Return the job's data sets for training, and those for validation."""
    return {LLAMA_FACTORY: _llama_factory_sets, SWIFT: _swift_sets, TRL: _trl_sets}[job.peer](job)


def from_here(path: Path) -> str:
    """Return a path from the working directory if it lies below that."""
    return os.path.relpath(path) if path.absolute().is_relative_to(Path.cwd()) else str(path)


def _local(path: Path) -> str:
    """Return a data file's path, or a pattern for the files of a folder."""
    return from_here(path / "*" if path.is_dir() else path)


def _without_nulls(**entry: object) -> Entry:
    return {key: value for key, value in entry.items() if value is not None}


def _llama_factory_sets(job: Job) -> tuple[list[DataSet], list[DataSet]]:
    folder = str(job.take("dataset_dir"))
    limit = job.number("max_samples")
    if "train_dataset" in job.given:
        return _v1_sets(job, "train_dataset"), _v1_sets(job, "eval_dataset")
    path = find_beside(job.path, f"{folder}/dataset_info.json")
    names = [job.items("dataset"), job.items("eval_dataset")]
    if not path.is_file():
        job.leave("dataset", f"there is no {folder}/dataset_info.json to look it up in")
        return [], []
    described = read_json_file(path)
    if unknown := [name for name in (*names[0], *names[1]) if not isinstance(described.get(name), Mapping)]:
        hint = suggest(str(unknown[0]), described)
        advice = f" ({hint})" if hint.startswith("Did") else ""
        job.leave("dataset", f"{path} lacks the data set '{unknown[0]}'{advice}")
    train = [_described_set(job, path.parent, name, described[name], limit) for name in names[0] if name not in unknown]
    val = [_described_set(job, path.parent, name, described[name], limit) for name in names[1] if name not in unknown]
    return train, val


def _described_set(job: Job, folder: Path, name: str, info: Mapping[str, Any], limit: int | None) -> DataSet:
    hubs = [hub for hub, key in _HUB_KEYS.items() if key in info]
    if hubs:
        hub = hubs[-1] if uses_modelscope(job) else hubs[0]
        entry = {
            "name_or_path": info[_HUB_KEYS[hub]],
            "hub": hub,
            "subset": info.get("subset"),
            "split": info.get("split", "train"),
        }
    elif "file_name" in info:
        entry = {"name_or_path": _local(folder / info["file_name"])}
    else:
        raise UserError(
            f"{folder / 'dataset_info.json'}: '{name}' has no file_name, hf_hub_url or ms_hub_url. Add one."
        )
    if tags := sorted(set(info.get("tags", {}).values()) - _KNOWN_TAGS):
        job.leave("dataset", f"the messages of '{name}' have the tags {', '.join(tags)}. Rename them to OpenAI's")
    if info.get("folder"):
        job.leave("dataset", f"only the folder {info['folder']} of '{name}' was used. Name its files in dataset.train")
    if info.get("formatting") == "openai":
        job.leave("dataset", f"LLaMA-Factory adds a line of its own to the system prompts of '{name}'")
    roles = info.get("columns", _USUAL_COLUMNS.get(info.get("formatting", "alpaca"), {}))
    roles = {role: column for role, column in roles.items() if column}
    if job.kind == "pt":
        columns = {"text": roles.get("prompt", "text")}
    else:
        columns = {_FIELDS[role]: column for role, column in roles.items() if role in _FIELDS}
    if media := sorted(roles.keys() - _FIELDS.keys()):
        job.leave("dataset", f"'{name}' has {', '.join(media)}, and only text and images are trained here")
    return DataSet(_without_nulls(**entry), columns, set(columns.values()), info.get("num_samples"), limit)


def _v1_sets(job: Job, setting: str) -> list[DataSet]:
    name = job.take(setting)
    if not isinstance(name, str) or not name.endswith((".yaml", ".yml")):
        return [DataSet({"name_or_path": name})] if name else []
    if not (path := find_beside(job.path, name)).is_file():
        job.leave(setting, "there is no such file")
        return []
    sets = []
    for info in read_mapping(path, allows_empty_values=True).values():
        source = _local(find_beside(path, info["path"])) if info.get("source") == "local" else info["path"]
        entry = _without_nulls(name_or_path=source, split=info.get("split"), weight=info.get("weight"))
        sets.append(DataSet(entry, drawn=info.get("size")))
    return sets


def _swift_sets(job: Job) -> tuple[list[DataSet], list[DataSet]]:
    train = [_swift_set(job, str(text), split=None) for text in job.items("dataset")]
    val = [_swift_set(job, str(text), split="train") for text in job.items("val_dataset")]
    renamed = job.take("columns") or {}
    hidden = [column for column, name in renamed.items() if name in ("_", "-")]
    job.put("dataset.ignore_fields", hidden or None)
    columns = {name: column for column, name in renamed.items() if column not in hidden}
    return [replace(one, columns=columns) for one in train], [replace(one, columns=columns) for one in val]


def _swift_set(job: Job, text: str, split: str | None) -> DataSet:
    """ms-swift names a data set as `[hf::|ms::]name[:subset][#rows]`."""
    found = re.fullmatch(r"(?:(?P<hub>hf|ms)::)?(?P<name>.+?)(?:#(?P<rows>\d+))?", text, re.IGNORECASE | re.DOTALL)
    assert found is not None
    count = int(found["rows"]) if found["rows"] else None
    path = find_beside(job.path, found["name"])
    if path.exists() or path.suffix.lower() in SUFFIXES or found["name"].startswith((".", "/", "~")):
        return DataSet({"name_or_path": _local(path)}, drawn=count)
    name, _, subset = found["name"].partition(":")
    is_modelscope = found["hub"].lower() == "ms" if found["hub"] else uses_modelscope(job)
    hub = "modelscope" if is_modelscope else "huggingface"
    return DataSet(_without_nulls(name_or_path=name, hub=hub, subset=subset or None, split=split), drawn=count)


def _trl_sets(job: Job) -> tuple[list[DataSet], list[DataSet]]:
    name = job.take("dataset_name")
    subset = job.take("dataset_config")
    train_split = job.take("dataset_train_split")
    test_split = job.take("dataset_test_split")
    train = []
    for one in job.take("datasets") or []:
        train += _trl_splits(job, one["path"], one.get("name"), one.get("split", "train"), one.get("data_files"))
        if others := sorted(one.keys() - {"path", "name", "split", "data_files"}):
            job.leave("datasets", f"{', '.join(others)} is not read")
    if job.given.get("datasets") or not name:
        return train, []
    evaluates = any(job.given.get(name) not in (None, "no", False) for name in ("eval_strategy", "evaluation_strategy"))
    val = _trl_splits(job, name, subset, test_split) if evaluates else []
    return _trl_splits(job, name, subset, train_split), val


def _trl_splits(job: Job, name: str, subset: str | None, split: str, files: object = None) -> list[DataSet]:
    rows = re.fullmatch(r"(\w+)\[:(\d+)\]", split)
    text = job.take("dataset_text_field") or "text"
    used = {*_TRL_DIALOGUES, *_TRL_ANSWERS, *_MEDIA}
    if job.kind in ("sft", "pt"):
        used = {*_TRL_DIALOGUES, *_TRL_TOKENS, *_MEDIA, "completion", text}
    elif job.kind in ONLINE_KINDS:
        used = {*_TRL_DIALOGUES, *_MEDIA, "solution"}
    elif job.kind == "kto":
        used.add("label")
    elif job.kind in ("rm", "reward"):
        used.add("margin")
    entries = _trl_entries(job, name, subset, rows[1] if rows else split, files)
    return [DataSet(entry, {"text": text}, used, first=int(rows[2]) if rows else None) for entry in entries]


def _trl_entries(job: Job, name: str, subset: str | None, split: str, files: object) -> list[Entry]:
    path = find_beside(job.path, name)
    if files:
        by_split: Mapping[str, Any] = files if isinstance(files, Mapping) else {"train": files}
        found = [by_split[split]] if isinstance(by_split.get(split), str) else by_split.get(split, [])
    elif path.is_dir():
        found = list(map(_local, _files_of_split(path, split)))
    elif path.suffix.lower() in SUFFIXES:
        found = [_local(path)] if split == "train" else []
    else:
        return [_without_nulls(name_or_path=name, subset=subset, split=split)]
    if not found:
        job.leave(job.data_setting, f"no files are known to be its split '{split}'. Name them in the section dataset")
    return [{"name_or_path": file} for file in found]


def _files_of_split(folder: Path, split: str) -> list[Path]:
    """The library `datasets` finds a folder's splits by a word in their paths. Without any, all files are `train`."""
    files = sorted(file for file in folder.rglob("*") if file.is_file() and set(file.suffixes) & set(SUFFIXES))
    words = {file: set(re.split(r"[-._ 0-9/]+", file.relative_to(folder).as_posix())) for file in files}
    if split == "train" and not any(names & one for names in _SPLIT_WORDS.values() for one in words.values()):
        return files
    return [file for file in files if words[file] & _SPLIT_WORDS.get(split, {split})]
