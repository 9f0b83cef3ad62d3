"""Tells a model's own files from whatever else lies in its folder, and rids them of this machine's paths."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from framework.core import UserError
from framework.core.files import writing
from framework.core.model_files import is_document, is_loaded
from framework.core.owned import Record, files_in, staged_folder
from framework.models.folder import read_settings

_BASE = "base_model_name_or_path"
_SETTINGS = "config.json", "configuration.json", "special_tokens_map.json"


def model_files(folder: Path, part: str = "") -> dict[str, Path]:
    """Return the files of the model in `folder`, or in its subfolder `part`, by their paths within that.

    They are the recorded ones, as the user may have edited them. Without a record, they are those that a loader reads.

    Raises:
        UserError: A recorded file is missing.
    """
    if not part and folder.name == "adapter" and Record.read(folder.parent).files:
        return model_files(folder.parent, folder.name)
    record = Record.read(folder)
    if missing := record.lacks():
        raise UserError(f"'{folder}' has lost its {missing[0]}. Export the model again.")
    names = list(record.files) or [*filter(_is_known, files_in(folder)), *_code_files(folder)]
    paths = (folder / name for name in sorted(names))
    top = folder / part
    return {path.relative_to(top).as_posix(): path for path in paths if path.is_relative_to(top) and path.is_file()}


def copy_model(files: Mapping[str, Path], folder: Path, step: int) -> None:
    """Write the `model_files` of a model of `step` to a new `folder`."""
    target = folder.resolve()
    fix = "Free some space, or name another folder."
    with writing(folder, fix), staged_folder(target, target.parent, {"step": step}) as stage:
        for name, path in files.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, stage / name)


def without_local_paths(files: Mapping[str, Path]) -> dict[str, bytes]:
    """Return the content of those settings and cards that name a local path, with only its last part left."""
    settings = {name: read_settings(path) for name, path in files.items() if name.endswith(_SETTINGS)}
    paths = {path for content in settings.values() for path in _local_paths(content)}
    changed = {}
    for name, content in settings.items():
        if (cleaned := _shortened(content, paths)) != content:
            changed[name] = (json.dumps(cleaned, indent=2, ensure_ascii=False) + "\n").encode()
    for name in filter(is_document, files):
        text = original = files[name].read_bytes()
        for path in sorted(paths, key=len, reverse=True):
            text = text.replace(path.encode(), Path(path).name.encode())
        if text != original:
            changed[name] = text
    return changed


def _is_known(name: str) -> bool:
    return is_loaded(name) or (is_document(name) and Path(name).parent.name in ("", "adapter"))


def _code_files(folder: Path) -> list[str]:
    """Return the Python files that the model's settings name, and those that they import."""
    from transformers.dynamic_module_utils import get_relative_import_files

    named = json.dumps([read_settings(path).get("auto_map") for path in folder.glob("*config.json")])
    modules = [path for path in folder.glob("*.py") if f'"{path.stem}.' in named]
    imported = [Path(file) for path in modules for file in get_relative_import_files(path)]
    return sorted({path.name for path in (*modules, *imported)})


def _local_paths(content: Mapping[str, object]) -> Iterator[str]:
    for key, value in content.items():
        if isinstance(value, Mapping):
            yield from _local_paths(value)
        elif isinstance(value, str) and "/" in value and key.endswith(("_path", "_file", "_dir")):
            # A hub's id has one slash, and is no folder.
            is_folder = key == _BASE and (value.count("/") > 1 or Path(value).is_dir())
            if is_folder or value.startswith(("/", "~", ".")):
                yield value


def _shortened(value: object, paths: set[str]) -> object:
    if isinstance(value, Mapping):
        return {key: _shortened(part, paths) for key, part in value.items()}
    return Path(value).name if isinstance(value, str) and value in paths else value
