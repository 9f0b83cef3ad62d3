"""Config: a nested mapping with attribute access, read from JSON or YAML."""

import json
import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import addict
import yaml

from framework.core import warn
from framework.core.errors import ConfigError, excerpt, suggest
from framework.core.files import open_text, write_text
from framework.core.limits import TOO_DEEP, exceeded_limit

MAX_CONFIG_CHARACTERS = 2**20
_YAML_SUFFIXES = (".yaml", ".yml")
_ABSENT = object()
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
# YAML 1.1 wants a dot and a signed exponent, so PyYAML alone reads 1e-4 as text.
_SCIENTIFIC_NOTATION = (
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)
_LEADING_ZEROS = "tag:yaml.org,2002:int", re.compile(r"^[-+]?0\d+$"), list("-+0")


class _Dumper(yaml.SafeDumper):
    """Quotes the text that would be read back as a number."""


_Dumper.add_implicit_resolver(*_SCIENTIFIC_NOTATION)
_Dumper.add_implicit_resolver(*_LEADING_ZEROS)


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
        """Read a JSON or YAML file. Its keys are not checked against the schema here.

        Raises:
            UserError: The file cannot be read or parsed, repeats a key, or is too large to be a config.
        """
        path = Path(filename).expanduser()
        with open_text(path) as file:
            text = file.read(MAX_CONFIG_CHARACTERS + 1)
        if len(text) > MAX_CONFIG_CHARACTERS:
            raise ConfigError(f"{path}: it has over {MAX_CONFIG_CHARACTERS:,} characters. Is it data, and no config?")
        try:
            content = _parse(text, path) if text.strip() else None
        except RecursionError:
            raise ConfigError(f"{path}: {TOO_DEEP}") from None
        except ValueError as error:  # Such as a date that does not exist, or a number of thousands of digits.
            raise ConfigError(f"{path}: a value cannot be read ({error}). Put it in quotes if it is text.") from None
        if problem := exceeded_limit(content):
            raise ConfigError(f"{path}: {problem}")
        if not isinstance(content, dict):
            raise ConfigError(f'{path}: a config is an object with keys such as "model", "dataset" and "train".')
        return cls(content)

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
            section: object = self
            for part in parents:
                if _child(section, part) in (_ABSENT, None):
                    _assign(section, part, {}, key_chain)
                section = _child(section, part)
            _assign(section, last, value, key_chain)

    def dump(self, file: str | PathLike[str] | None = None) -> str:
        """Return the config as text, and write it to `file` if given. It is JSON unless `file` is named as YAML."""
        if file is not None and Path(file).suffix.lower() in _YAML_SUFFIXES:
            text = yaml.dump(self.to_dict(), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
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
        try:
            options[key] = json.loads(text)
        except json.JSONDecodeError:
            options[key] = _PYTHON_CONSTANTS.get(text, text)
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
    # The options of different types would not fit each other, so such a section is replaced.
    if isinstance(old, dict) and isinstance(value, Mapping) and not _name_different_types(old, value):
        for key, item in value.items():
            _assign(old, key, item, key_chain)
    elif isinstance(section, dict):
        section[part] = value
    elif isinstance(section, list) and old is not _ABSENT:
        section[int(part)] = _as_config_dict(value)
    else:
        raise ConfigError(f"{key_chain}: cannot set '{part}' inside {json.dumps(section, default=str)}.")


def _name_different_types(old: Mapping[str, object], new: Mapping[str, object]) -> bool:
    return "type" in old and "type" in new and old["type"] != new["type"]


def _refuse_repeated_keys(pairs: list[tuple[Any, Any]], path: Path) -> dict[Any, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ConfigError(f"{path}: the key '{repeated[0]}' is given twice in one section. Keep one.")
    return dict(pairs)


def _parse(text: str, path: Path) -> object:
    """Parse JSON or YAML, as the extension says. With any other extension, text that begins with a brace is JSON."""
    suffix = path.suffix.lower()
    if suffix in _YAML_SUFFIXES or (suffix != ".json" and not text.lstrip().startswith("{")):
        return _parse_yaml(text, path)
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: _refuse_repeated_keys(pairs, path))
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}, at "
            f"{excerpt(text, error.pos)}). JSON needs double quotes, and allows no comments or trailing commas."
        ) from None


def _parse_yaml(text: str, path: Path) -> object:
    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            _refuse_repeated_keys([(key.value, value) for key, value in node.value], path)
            for key, value in node.value:
                if key.value == "lora" and value.tag.endswith(":null") and not value.value:
                    warn(
                        f"{path}, line {key.start_mark.line + 1}: lora has no value, so all weights are trained. Write "
                        "`lora: {}` for an adapter with the default settings, or `lora: null` for none."
                    )
            return super().construct_mapping(node, deep)

        def construct_decimal(self, node: yaml.ScalarNode) -> int:
            """YAML 1.1 reads 016 as the octal for 14."""
            return int(node.value) if re.fullmatch(r"[-+]?\d+", node.value) else self.construct_yaml_int(node)

    Loader.add_constructor("tag:yaml.org,2002:int", Loader.construct_decimal)
    Loader.add_implicit_resolver(*_LEADING_ZEROS)
    Loader.add_implicit_resolver(*_SCIENTIFIC_NOTATION)
    try:
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        problem = f"{path}: not valid YAML ({error})"
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            near = excerpt(text, error.problem_mark.index)
            problem = f"{path}, line {error.problem_mark.line + 1}: not valid YAML ({error.problem}, at {near})"
        raise ConfigError(f"{problem}. Indent with spaces, and put one after each colon.") from None
