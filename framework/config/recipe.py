"""Compares a run's config with the one that its checkpoint holds.

A run's recipe is its config without its secrets, and without the keys that the schema marks with
`may_change_on_resume`.
"""

import dataclasses
import json
import typing
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any

from framework.config import schema
from framework.config.fields import MAY_CHANGE_ON_RESUME, Component
from framework.config.signature import read_signature, section_class, union_members
from framework.core.secret import hidden, is_all_hidden, without_secrets

_MAX_VALUE_LENGTH = 80


@dataclasses.dataclass(frozen=True)
class Difference:
    """One way in which a run differs from a saved one. As a string, it is `key: description`."""

    key: str
    description: str

    def __str__(self) -> str:
        return f"{self.key}: {self.description}"


def recipe_changes(before: Mapping[str, Any], now: schema.RunConfig) -> list[Difference]:
    """Return each difference that forbids resuming, given a checkpoint's config and that of the present run."""
    # A checkpoint holds JSON, in which a number as a key has become text.
    present = json.loads(json.dumps(now.to_dict()))
    return list(_differences(hidden(before), present, "", keys_that_may_change(type(now)), type(now)))


def keys_that_may_change(section: type = schema.RunConfig) -> set[str]:
    """Return the dotted keys that may differ on resuming. Each stands for all that is under it too."""
    keys: set[str] = set()
    for key, subkeys in _settings(section):
        if subkeys:
            keys.update(f"{key}.{subkey}" for subkey in subkeys)
        elif subkeys is not None:
            keys.add(key)
    return keys


def _settings(section: type, prefix: str = "") -> Iterator[tuple[str, Collection[str] | None]]:
    """Yield each dotted key with its `may_change_on_resume` mark, if any. An unmarked section gives the keys in it."""
    parameters = read_signature(section).parameters  # Unlike the fields, these have their annotations evaluated.
    for field in dataclasses.fields(section):
        key = prefix + field.name
        subkeys = field.metadata.get(MAY_CHANGE_ON_RESUME)
        if subkeys is None and field.init and (subsection := section_class(parameters[field.name].annotation)):
            yield from _settings(subsection, f"{key}.")
        else:
            yield key, subkeys


def differences(before: object, now: object, key: str = "") -> list[Difference]:
    """Compare two JSON values that stand at the dotted `key`, without their secrets.

    An entry that only one side has is a difference in a mapping that is the value of one of the config's keys. In a
    section it is none, since it came with another release, or with another `type`, which is reported.
    """
    return list(_differences(hidden(before, key), hidden(now, key), key, (), schema.RunConfig))


def _differences(
    before: object, now: object, key: str, ignored: Collection[str], config_class: type
) -> Iterator[Difference]:
    if _is_ignored(key, ignored) or _is_same(before, now):
        return
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        prefix = f"{key}." if key else ""
        has_one_sided_entry = not all(_is_ignored(prefix + name, ignored) for name in _one_sided(before, now))
        if not (has_one_sided_entry and _is_value(key, config_class)):
            for name in (name for name in now if name in before):
                yield from _differences(before[name], now[name], prefix + name, ignored, config_class)
            return
    yield Difference(key, f"was {json.dumps(before)[:_MAX_VALUE_LENGTH]}, now {json.dumps(now)[:_MAX_VALUE_LENGTH]}")


def _is_ignored(key: str, ignored: Collection[str]) -> bool:
    """A `*` in an ignored key stands for a name that the user has chosen."""
    return any(fnmatchcase(key, pattern) for pattern in ignored)


def _is_same(before: object, now: object) -> bool:
    """Return whether two values are equal but for their hidden secrets, which may also have come or gone."""
    if before == now:
        return True
    if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        return all(map(_is_same, before, now))
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        shared = before.keys() & now.keys()
        return not _one_sided(before, now) and all(_is_same(before[name], now[name]) for name in shared)
    return is_all_hidden(before) or is_all_hidden(now) or without_secrets(before) == without_secrets(now)


def _one_sided(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """Return the names of the entries that only one side has, and that are no secrets."""
    return [name for name in before.keys() ^ now.keys() if not is_all_hidden(before.get(name, now.get(name)))]


def _is_value(key: str, config_class: type) -> bool:
    """Return whether the schema has a value at or above the dotted `key`, and so neither a section nor nothing."""
    section: type | None = config_class
    for name in key.split("."):
        if section is None:
            break
        if issubclass(section, Component):
            section = section.subsections.get(name)
        elif parameter := read_signature(section).parameters.get(name):
            section = _section_in(parameter.annotation)
        else:
            return False
    return section is None


def _section_in(annotation: object) -> type | None:
    """Return the dataclass or the class of component that a key's value has after the check, if it has either."""
    if typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    classes = [member for member in union_members(annotation) if isinstance(member, type)]
    return section_class(annotation) or next((one for one in classes if issubclass(one, Component)), None)
