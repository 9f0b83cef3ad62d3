"""Converts the settings of a peer's job that name its data, and say how rows become tokens."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.config.data_entries import SUFFIXES
from framework.config.parsing import read_mapping
from framework.convert.job import LLAMA_FACTORY, SWIFT, TRL, Job
from framework.convert.launch import find_beside
from framework.convert.model import uses_modelscope
from framework.core import UserError, suggest
from framework.core.files import read_json_file

Entry = dict[str, Any]
# For each of LLaMA-Factory's roles of a column, our field, and the other names that need no mapping.
_FIELDS = {
    "prompt": ("instruction", "prompt"),
    "query": ("input",),
    "response": ("output",),
    "messages": ("messages", "conversations", "conversation"),
    "kto_tag": ("label", "kto_tag"),
    **{name: (name,) for name in ("history", "system", "tools", "chosen", "rejected")},
}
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
_HUB_KEYS = {"huggingface": "hf_hub_url", "modelscope": "ms_hub_url"}
_OVERFLOW = {"delete": "drop", "right": "truncate", "left": "truncate", "split": "split", "raise": "error"}


def convert_data(job: Job) -> None:
    """Set the sections `dataset` and `preprocessor`."""
    train, val = {LLAMA_FACTORY: _llama_factory_sets, SWIFT: _swift_sets, TRL: _trl_sets}[job.peer](job)
    for key, entries in (("dataset.train", train), ("dataset.val", val)):
        short = [entry["name_or_path"] if len(entry) == 1 else entry for entry in entries]
        job.put(key, short[0] if len(short) == 1 else short or None)
    if job.peer != SWIFT and any("max_rows" in entry for entry in (*train, *val)):
        job.put("dataset.sample", "first")  # Only ms-swift draws them at random.
    if not train:
        job.notes.append("It names no training data that can be carried over. Set dataset.train.")
    share = job.number("val_size", "split_dataset_ratio", "test_split_size")
    if share and share >= 1:
        job.leave("val_size", "set dataset.val_ratio to a share of the rows")
    elif share and not val:
        job.put("dataset.val_ratio", share)
    _convert_preprocessor(job)


def _convert_preprocessor(job: Job) -> None:
    if job.peer == TRL and job.given.get("max_length", 0) is None:
        job.defaults |= {"max_length": None, "truncation_strategy": None}
        job.put("preprocessor.overflow", "error")
        job.notes.append(
            "The job limits no row's length. A long row stops this run: then raise preprocessor.max_length."
        )
    job.put("preprocessor.max_length", job.number("cutoff_len", "max_length", "max_seq_length"))
    strategy = job.take("truncation_strategy")
    job.put("preprocessor.overflow", _OVERFLOW.get(strategy))
    if strategy == "left" or job.take("truncation_mode") == "keep_end":
        job.leave("truncation_strategy" if strategy == "left" else "truncation_mode", "a long row loses its end here")
    template = job.take("template")
    if template == "chatml":
        job.put("preprocessor.chat_template", "chatml")
    elif template and job.kind != "pt":
        job.leave("template", "the model's own is used; one without any needs preprocessor.chat_template")
    job.put("preprocessor.chat_template_kwargs.enable_thinking", job.take("enable_thinking"))
    if job.take("mask_history") or job.given.get("loss_scale") == "last_round":
        job.put("preprocessor.train_turns", "last")
    if job.given.get("loss_scale") in ("default", "last_round"):
        job.take("loss_scale")
    for name in ("system", "default_system"):
        if job.take(name):
            job.leave(name, "put it in the rows' field system")
    if job.peer == TRL and job.kind == "sft":
        if not job.take("assistant_only_loss"):
            job.notes.append("TRL trains all tokens of rows with `messages`. Here only the assistant's are trained.")
        if job.take("completion_only_loss") is False:
            job.leave("completion_only_loss", "a prompt is never trained")
        if (column := job.take("dataset_text_field")) not in (None, "text"):
            job.put("dataset.columns.text", column)
    if job.given.get("packing") or job.given.get("neat_packing") or (job.peer, job.kind) == (LLAMA_FACTORY, "pt"):
        job.notes.append(
            "With packing, the job's batch size counted full sequences. Here it counts rows, so raise it by the number "
            "of rows that fit into one."
        )


def _local(path: Path) -> str:
    """Return a path from the working directory if it lies below that, and a pattern for the files of a folder."""
    path = Path(os.path.relpath(path)) if path.absolute().is_relative_to(Path.cwd()) else path
    return str(path / "*" if path.is_dir() else path)


def _without_nulls(**entry: object) -> Entry:
    return {key: value for key, value in entry.items() if value is not None}


def _llama_factory_sets(job: Job) -> tuple[list[Entry], list[Entry]]:
    if "train_dataset" in job.given:
        return _v1_entries(job, "train_dataset"), _v1_entries(job, "eval_dataset")
    folder = str(job.take("dataset_dir"))
    path = find_beside(job.path, f"{folder}/dataset_info.json")
    names = [job.items("dataset"), job.items("eval_dataset")]
    if not path.is_file():
        job.leave("dataset", f"there is no {folder}/dataset_info.json to look it up in")
        return [], []
    described = read_json_file(path)
    limit = job.number("max_samples")
    if unknown := [name for name in (*names[0], *names[1]) if not isinstance(described.get(name), Mapping)]:
        hint = suggest(str(unknown[0]), described)
        job.notes.append(
            f"{path} lacks the data set '{unknown[0]}', so it is left out. {hint if hint.startswith('Did') else ''}"
        )
    train = [_entry(job, path.parent, name, described[name], limit) for name in names[0] if name not in unknown]
    val = [_entry(job, path.parent, name, described[name], limit) for name in names[1] if name not in unknown]
    return train, val


def _entry(job: Job, folder: Path, name: str, info: Mapping[str, Any], limit: int | None) -> Entry:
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
    entry["max_rows"] = min(filter(None, [limit, info.get("num_samples")]), default=None)
    for role, column in info.get("columns", {}).items():
        field, *same = ("text",) if (role, job.kind) == ("prompt", "pt") else _FIELDS.get(role, ("",))
        if not field:
            job.notes.append(f"The data set '{name}' has {role}, and only text is trained here.")
        elif column not in (field, None) and (role == "prompt" or column not in same):
            _map_column(job, name, field, column)
    if tags := sorted(set(info.get("tags", {}).values()) - _KNOWN_TAGS):
        job.notes.append(
            f"The messages of '{name}' have the tags {', '.join(tags)}. Rename them to OpenAI's in the file."
        )
    if info.get("folder"):
        job.notes.append(f"Of the data set '{name}', only the folder {info['folder']} was used. Name its files here.")
    return _without_nulls(**entry)


def _map_column(job: Job, name: str, field: str, column: str) -> None:
    if job.config.safe_get(f"dataset.columns.{field}", column) == column:
        job.put(f"dataset.columns.{field}", column)
    else:
        job.notes.append(f"dataset.columns serves all files, so rename the column '{column}' of '{name}' to '{field}'.")


def _v1_entries(job: Job, setting: str) -> list[Entry]:
    name = job.take(setting)
    if not isinstance(name, str) or not name.endswith((".yaml", ".yml")):
        return [{"name_or_path": name}] if name else []
    if not (path := find_beside(job.path, name)).is_file():
        job.leave(setting, "there is no such file")
        return []
    return [
        _without_nulls(
            name_or_path=_local(find_beside(path, info["path"])) if info.get("source") == "local" else info["path"],
            split=info.get("split"),
            max_rows=info.get("size"),
            weight=info.get("weight"),
        )
        for info in read_mapping(path, allows_empty_values=True).values()
    ]


def _swift_sets(job: Job) -> tuple[list[Entry], list[Entry]]:
    train = [_swift_entry(job, str(text), split=None) for text in job.items("dataset")]
    val = [_swift_entry(job, str(text), split="train") for text in job.items("val_dataset")]
    if any("max_rows" in one for one in train):
        job.notes.append("For `#N`, other rows are drawn here than in ms-swift, and a smaller set is not repeated.")
    columns = job.take("columns")
    if isinstance(columns, Mapping):
        for column, field in columns.items():
            job.put(f"dataset.columns.{field}", column if field not in ("_", "-") else None)
    return train, val


def _swift_entry(job: Job, text: str, split: str | None) -> Entry:
    """ms-swift names a data set as `[hf::|ms::]name[:subset][#rows]`."""
    found = re.fullmatch(r"(?:(?P<hub>hf|ms)::)?(?P<name>.+?)(?:#(?P<rows>\d+))?", text, re.IGNORECASE | re.DOTALL)
    assert found is not None
    count = int(found["rows"]) if found["rows"] else None
    path = find_beside(job.path, found["name"])
    if path.exists() or path.suffix.lower() in SUFFIXES or found["name"].startswith((".", "/", "~")):
        return _without_nulls(name_or_path=_local(path), max_rows=count)
    name, _, subset = found["name"].partition(":")
    is_modelscope = found["hub"].lower() == "ms" if found["hub"] else uses_modelscope(job)
    hub = "modelscope" if is_modelscope else "huggingface"
    return _without_nulls(name_or_path=name, hub=hub, subset=subset or None, split=split, max_rows=count)


def _trl_sets(job: Job) -> tuple[list[Entry], list[Entry]]:
    name = job.take("dataset_name")
    subset = job.take("dataset_config")
    train_split = job.take("dataset_train_split") or "train"
    test_split = job.take("dataset_test_split") or "test"
    train = []
    for one in job.take("datasets") or []:
        train += _trl_entries(job, one["path"], one.get("name"), one.get("split", "train"), one.get("data_files"))
    if job.given.get("datasets") or not name:
        return train, []
    evaluates = job.given.get("eval_strategy") not in (None, "no", False)
    val = _trl_entries(job, name, subset, test_split) if evaluates else []
    return _trl_entries(job, name, subset, train_split), val


def _trl_entries(job: Job, name: str, subset: str | None, split: str, files: object = None) -> list[Entry]:
    if files:
        files = files.get(split, []) if isinstance(files, Mapping) else files
        return [{"name_or_path": file} for file in (files if isinstance(files, list) else [files])]
    path = find_beside(job.path, name)
    if path.is_dir():  # The library `datasets` finds the splits of a folder by the names of its files.
        found = sorted(file for file in path.rglob(f"*{split}*") if file.suffix in SUFFIXES)
        return [{"name_or_path": _local(file)} for file in found or [path]]
    if path.suffix.lower() in SUFFIXES:
        return [{"name_or_path": _local(path)}]
    rows = re.fullmatch(r"(\w+)\[:(\d+)\]", split)
    options = {"split": rows[1], "max_rows": int(rows[2])} if rows else {"split": split}
    return [_without_nulls(name_or_path=name, subset=subset, **options)]
