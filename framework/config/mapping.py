"""Config: a nested mapping with attribute access, read from JSON or YAML."""

import json
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import addict
import yaml

from framework.config.extending import EXTENDS, SWITCHED_SECTIONS, with_bases
from framework.config.parsing import YAML_SUFFIXES, Dumper, check_size, parse_value, read_mapping
from framework.core.errors import ConfigError, suggest
from framework.core.files import write_text
from framework.core.secret import hidden

_ABSENT = object()
_LONGEST_KEY_SHOWN = 100


class ConfigDict(addict.Dict):
    """A dict whose keys are attributes too, at every level. Unlike in addict, a missing key raises an error."""

    def __missing__(self, key: str) -> Any:
        raise KeyError(key)

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"the config has no key '{key}' here. {suggest(key, map(str, self))}")
        return self[key]

    def __setitem__(self, key: str, value: object) -> None:
        super().__setitem__(key, _as_config_dict(value))

    def __setattr__(self, key: str, value: object) -> None:
        if key == "freeze":  # addict refuses a key that has the name of one of its methods.
            self[key] = value
        else:
            super().__setattr__(key, value)

    @property
    def freeze(self) -> Any:
        """The key of that name, as in `model.freeze`. Where there is none, this is addict's method."""
        return self["freeze"] if "freeze" in self else super().freeze

    def to_dict(self) -> dict[str, Any]:
        """Return a deep copy that is made of plain dicts and lists."""
        return _as_builtin(self)


def _as_builtin(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _as_builtin(item) for key, item in value.items()}
    return [_as_builtin(item) for item in value] if isinstance(value, list | tuple) else value


def _as_config_dict(value: object) -> object:
    return ConfigDict(value) if isinstance(value, dict) and not isinstance(value, ConfigDict) else value


class Config(ConfigDict):
    """A whole config, with the methods of ModelScope's `Config`. `Config(mapping)` makes one from a dict."""

    @classmethod
    def from_file(cls, filename: str | PathLike[str]) -> Self:
        """Read a JSON or YAML file, laid over those that it `extends`. Its keys are not checked here.

        Raises:
            UserError: The file cannot be read or parsed, repeats a key or gives it no value, or is too large.
        """
        path = Path(filename).expanduser()
        return cls(with_bases(read_mapping(path), path))

    def safe_get(self, key_chain: str, default: object = None) -> Any:
        """Return the value at a dotted key such as `train.hooks[0].type`, or `default` if there is none."""
        value: Any = self
        for part in _split_key(key_chain):
            value = _child(value, part)
        return default if value is _ABSENT else value

    def merge_from_dict(self, options: Mapping[str, Any]) -> None:
        """Set values in place, and create the sections that are missing on the way.

        Args:
            options: The values by dotted key, such as `{"train.optimizer.lr": 1e-4}`. A mapping is merged into the
                section that is there, or replaces it if it names another `type`.
        """
        for key_chain, value in options.items():
            *parents, last = _split_key(key_chain)
            check_size(value, key_chain[:_LONGEST_KEY_SHOWN], levels_above=len(parents) + 1)
            section: object = self
            for part in parents:
                if _child(section, part) in (_ABSENT, None):
                    _assign(section, part, {}, key_chain)
                elif isinstance(switch := _child(section, part), bool) and _is_switched(part, key_chain):
                    _assign(section, part, {"enabled": switch}, key_chain)
                section = _child(section, part)
            _assign(section, last, value, key_chain)

    def dump(self, file: str | PathLike[str] | None = None) -> str:
        """Return the config as text, and write it to `file` if given. It is JSON unless `file` is named as YAML."""
        if file is not None and Path(file).suffix.lower() in YAML_SUFFIXES:
            text = yaml.dump(self.to_dict(), Dumper=Dumper, sort_keys=False, allow_unicode=True)
        else:
            text = json.dumps(self, indent=2, ensure_ascii=False) + "\n"
        if file is not None:
            write_text(Path(file), text)
        return text


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Turn `dotted.key=value` arguments into options for `Config.merge_from_dict`.

    A value is JSON, Python's `True`, `False` or `None`, or else text.
    """
    options = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise ConfigError(f"'{argument}' is not an override. Write it as dotted.key=value.")
        if key == EXTENDS:
            raise ConfigError(f"{EXTENDS}: it cannot be an override. Write it into the config's file.")
        options[key] = parse_value(text, key)
    return options


def _split_key(key_chain: str) -> list[str]:
    return re.sub(r"\[(\d+)\]", r".\1", key_chain).split(".")


def _child(section: object, part: str) -> object:
    if isinstance(section, Mapping):
        return section.get(part, _ABSENT)
    if isinstance(section, list) and part.isdecimal() and int(part) < len(section):
        return section[int(part)]
    return _ABSENT


def _assign(section: object, part: str, value: object, key_chain: str) -> None:
    old = _child(section, part)
    if isinstance(old, dict) and isinstance(value, bool) and _is_switched(part, key_chain):
        value = {"enabled": value}  # The section's other keys stay.
    # The options of different types would not fit each other, so such a section is replaced.
    if isinstance(old, dict) and isinstance(value, Mapping) and not _name_different_types(old, value):
        for key, item in value.items():
            _assign(old, key, item, key_chain)
    elif isinstance(section, dict):
        section[part] = value
    elif isinstance(section, list) and old is not _ABSENT:
        section[int(part)] = _as_config_dict(value)
    else:
        parent = key_chain.rpartition(".")[0]
        raise ConfigError(
            f"{key_chain}: cannot set '{part}' inside {json.dumps(hidden(section, parent), default=str)}."
        )


def _is_switched(part: str, key_chain: str) -> bool:
    return part in SWITCHED_SECTIONS and _split_key(key_chain)[:2] in (["train"], ["train", part])


def _name_different_types(old: Mapping[str, object], new: Mapping[str, object]) -> bool:
    return "type" in old and "type" in new and old["type"] != new["type"]
