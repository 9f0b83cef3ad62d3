"""The key `extends`, by which a config is laid over other files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.config.parsing import check_size, read_mapping
from framework.core.errors import ConfigError

EXTENDS = "extends"
MAX_FILES = 32
# The sections of `train` for which `true` or `false` is short for their key `enabled`.
SWITCHED_SECTIONS = "checkpoint", "export"
_MODELS = "model", "ref_model", "teacher"
# A split or a weight belongs to one data set, and a mapping of columns to one file.
_REPLACED_WHOLE = "dataset.train", "dataset.val", "dataset.columns"


def with_bases(config: Mapping[str, Any], file: Path | None = None) -> dict[str, Any]:
    """Return `config` laid over the files that it extends, and without that key.

    Args:
        config: The config as it was written.
        file: Its file, from whose folder the others are found. Without one, they are found from the working directory.
    """
    if EXTENDS not in config:
        return dict(config)
    whole = _resolved(config, [file] if file else [], [])
    check_size(whole, str(file or EXTENDS))
    return whole


def _resolved(config: Mapping[str, Any], chain: list[Path], read: list[Path]) -> dict[str, Any]:
    """`chain` holds the files that lead to `config`, with its own last, and `read` collects all files."""
    place = f"{chain[-1]}: {EXTENDS}" if chain else EXTENDS
    given = config.get(EXTENDS) or []
    names = given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str | Path) and str(name) for name in names):
        raise ConfigError(f"{place}: expected the path of a config file, or a list of them.")
    below: dict[str, Any] = {}
    for name in names:
        path = (chain[-1].parent if chain else Path()) / Path(name).expanduser()
        if not path.is_file():
            start = "this config's folder" if chain else "the working directory"
            raise ConfigError(f"{place}: there is no file '{path}'. A relative path starts from {start}.")
        if any(path.samefile(earlier) for earlier in chain):
            raise ConfigError(f"{place}: the files extend one another: {' > '.join(map(str, [*chain, path]))}.")
        read.append(path)
        if len(read) > MAX_FILES:
            raise ConfigError(f"{place}: a config may extend {MAX_FILES} files in all. Merge some.")
        below = _laid_over(below, _resolved(read_mapping(path), [*chain, path], read), "")
    return _laid_over(below, {key: value for key, value in config.items() if key != EXTENDS}, "")


def _laid_over(old: Any, new: Any, key: str) -> Any:
    if key in _REPLACED_WHOLE:
        return new
    if isinstance(new, Mapping):
        old = _long_form(old, key)
    elif isinstance(old, Mapping) and (key in _MODELS or _is_switched(key) or new == old.get("type")):
        new = _long_form(new, key)
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    # The options of one type would not fit another. The keys of `train` are the same for every trainer.
    if key != "train" and "type" in old and "type" in new and old["type"] != new["type"]:
        return new
    merged = dict(old)
    for name, value in new.items():
        merged[name] = _laid_over(old.get(name), value, f"{key}.{name}".removeprefix("."))
    return merged


def _long_form(value: object, key: str) -> object:
    """Return the section that a bare name or a switch stands for, and any other value as it is."""
    if isinstance(value, bool) and _is_switched(key):
        return {"enabled": value}
    if isinstance(value, str):
        return {"name_or_path" if key in _MODELS else "type": value}
    return value


def _is_switched(key: str) -> bool:
    return key in [f"train.{name}" for name in SWITCHED_SECTIONS]
