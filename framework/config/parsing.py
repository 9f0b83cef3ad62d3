"""Reads the JSON or YAML of a config file or of an override, within the limits on size and nesting."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from framework.core.errors import ConfigError, excerpt
from framework.core.files import open_text
from framework.core.limits import MAX_LEVELS, TOO_DEEP
from framework.core.secret import masked

MAX_CONFIG_CHARACTERS = 2**20
MAX_CONFIG_VALUES = 100_000
# Python reads YAML some hundred times more slowly than JSON.
MAX_YAML_VALUES = 20_000
YAML_SUFFIXES = (".yaml", ".yml")
_TOO_LONG = f"it has over {MAX_CONFIG_CHARACTERS:,} characters. Is it data, and no config?"
_TOO_MANY = f"it has over {MAX_CONFIG_VALUES:,} values. Is it data, and no config?"
_TOO_MANY_FOR_YAML = (
    f"it has over {MAX_YAML_VALUES:,} keys and values, counting those that its aliases stand for. Write it as JSON."
)
_MOST_DIGITS = 1000
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
# YAML 1.1 wants a dot and a signed exponent, so PyYAML alone reads 1e-4 as text.
_SCIENTIFIC_NOTATION = (
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)
_LEADING_ZEROS = "tag:yaml.org,2002:int", re.compile(r"^[-+]?0\d+$"), list("-+0")


class _Refused(Exception):
    """What is wrong with a text that is being parsed, and on which line if that is known."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        self.problem = problem
        self.place = "" if line is None else f", line {line + 1}"


class Dumper(yaml.SafeDumper):
    """Quotes the text that would be read back as a number."""


class _Loader(yaml.SafeLoader):
    """Measures each node as it is composed, since a merge key copies what its aliases stand for."""

    def __init__(self, text: str, allows_empty_values: bool) -> None:
        super().__init__(text)
        self.allows_empty_values = allows_empty_values
        self.level = 0
        self.value_count = 0
        self.counts: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        before = self.value_count
        self.level += 1
        if self.level > MAX_LEVELS + 1:
            raise _Refused(TOO_DEEP)
        node = super().compose_node(parent, index)
        self.level -= 1
        if is_alias and node not in self.counts:  # It is inside the node that it stands for.
            raise _Refused(TOO_DEEP)
        self.value_count += self.counts[node] if is_alias else 1
        self.counts[node] = self.value_count - before
        if self.value_count > MAX_YAML_VALUES:
            raise _Refused(_TOO_MANY_FOR_YAML)
        if isinstance(node, yaml.MappingNode) and not is_alias:
            self._check_entries(node)
        return node

    def _check_entries(self, node: yaml.MappingNode) -> None:
        entries = [(key, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]
        _without_repeated_keys([(key.value, value) for key, value in entries])
        for key, value in entries:
            if value.tag.endswith(":null") and not value.value and not self.allows_empty_values:
                raise _Refused(
                    f"'{key.value}' has no value. Give it one, indent its keys below it, or remove the line. A section "
                    f"with its defaults is `{key.value}: {{}}`, and none is `{key.value}: null`.",
                    key.start_mark.line,
                )

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        """YAML 1.1 reads 016 as the octal for 14, and 1:30 as 90."""
        if ":" in node.value:
            return node.value
        if len(node.value) > _MOST_DIGITS:
            raise ValueError(f"a number has over {_MOST_DIGITS:,} digits")
        if node.tag.endswith(":float"):
            return self.construct_yaml_float(node)
        return int(node.value) if re.fullmatch(r"[-+]?\d+", node.value) else self.construct_yaml_int(node)


Dumper.add_multi_representer(str, lambda dumper, text: dumper.represent_str(str(text)))  # Such as a `Secret`.
for _resolver in (_LEADING_ZEROS, _SCIENTIFIC_NOTATION):
    Dumper.add_implicit_resolver(*_resolver)
    _Loader.add_implicit_resolver(*_resolver)
    _Loader.add_constructor(_resolver[0], _Loader.construct_number)


def read_mapping(path: Path, allows_empty_values: bool = False) -> dict[str, Any]:
    """Return the object in a JSON or YAML file. With any other extension, text that begins with a brace is JSON.

    Args:
        path: The file, which may be compressed.
        allows_empty_values: Whether a key of YAML's that has no value stands for null, as in other tools' files.

    Raises:
        UserError: The file cannot be read or parsed, repeats a key, or is too large to be a config.
    """
    with open_text(path) as file:
        text = file.read(MAX_CONFIG_CHARACTERS + 1)
    if len(text) > MAX_CONFIG_CHARACTERS:
        raise ConfigError(f"{path}: {_TOO_LONG}")
    suffix = path.suffix.lower()
    is_yaml = suffix in YAML_SUFFIXES or (suffix != ".json" and not text.lstrip().startswith("{"))
    try:
        content = _Loader(text, allows_empty_values).get_single_data() if is_yaml else _parse_json(text)
    except _Refused as refused:
        raise ConfigError(f"{path}{refused.place}: {refused.problem}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}, at "
            f"{_excerpt(text, error.pos)}). JSON needs double quotes, and allows no comments or trailing commas."
        ) from None
    except yaml.YAMLError as error:
        raise ConfigError(
            f"{path}{_yaml_problem(error, text)}. Indent with spaces, and put one after each colon."
        ) from None
    except (AttributeError, LookupError, ValueError) as error:  # Such as a date that does not exist, or `!!bool 7`.
        raise ConfigError(f"{path}: a value cannot be read ({error}). Put it in quotes if it is text.") from None
    check_size(content, str(path))
    if not isinstance(content, dict):
        raise ConfigError(f'{path}: a config is an object with keys such as "model", "dataset" and "train".')
    return content


def parse_value(text: str, key: str) -> object:
    """Return the value of an override of `key`, which is JSON, Python's `True`, `False` or `None`, or else text."""
    try:
        return _parse_json(text) if text.strip() else text
    except _Refused as refused:
        raise ConfigError(f"{key}: {refused.problem}") from None
    except ValueError:
        return _PYTHON_CONSTANTS.get(text, text)


def check_size(value: object, place: str, levels_above: int = 0) -> None:
    """Raise a ConfigError that starts with `place` if a config, or a value that far down in one, is past a limit.

    The walk stops at the first limit, so a value that contains itself does no harm.
    """
    level = [value]
    characters = values = 0
    for _ in range(MAX_LEVELS + 1 - levels_above):
        next_level: list[object] = []
        for item in level:
            if isinstance(item, Mapping):
                characters += sum(len(key) for key in item if isinstance(key, str))
            if isinstance(item, Mapping | list | tuple):
                values += len(item)
                if values > MAX_CONFIG_VALUES:
                    raise ConfigError(f"{place}: {_TOO_MANY}")
                next_level += item.values() if isinstance(item, Mapping) else item
            characters += len(item) if isinstance(item, str) else 0
        if characters > MAX_CONFIG_CHARACTERS:
            raise ConfigError(f"{place}: {_TOO_LONG}")
        if not next_level:
            return
        level = next_level
    raise ConfigError(f"{place}: {TOO_DEEP}")


def _parse_json(text: str) -> object:
    try:
        return json.loads(text if text.strip() else "null", object_pairs_hook=_without_repeated_keys)
    except RecursionError:
        raise _Refused(TOO_DEEP) from None


def _without_repeated_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise _Refused(f"the key '{repeated}' is given twice in one section. Keep one.")
    return entries


def _yaml_problem(error: yaml.YAMLError, text: str) -> str:
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return f": not valid YAML ({error})"
    near = _excerpt(text, error.problem_mark.index)
    return f", line {error.problem_mark.line + 1}: not valid YAML ({error.problem}, at {near})"


def _excerpt(text: str, position: int) -> str:
    """Quote the text around `position`, without any secret on its line."""
    start = max(text.rfind("\n", 0, position) + 1, position - 5000)
    return excerpt(masked(text[start : position + 5000].partition("\n")[0]), position - start)
