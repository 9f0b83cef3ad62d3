"""Limits on the size of a row or a config. They lie far above real data, and keep a wrong file from taking hours."""

from collections.abc import Mapping

MAX_CHARACTERS = 2**24
MAX_LEVELS = 64
MAX_VALUES = 2**20
MAX_BLANK_CHARACTERS = 2**20
TOO_BLANK = f"it has over {MAX_BLANK_CHARACTERS:,} blank lines or spaces in a row, which is the limit. Remove them."
TOO_LONG = f"it has over {MAX_CHARACTERS:,} characters, which is the limit. Split it."
TOO_MANY = f"it has over {MAX_VALUES:,} values, which is the limit. Split it."
TOO_DEEP = f"it is nested over {MAX_LEVELS} levels deep, which is the limit. Simplify it."
_CONTAINERS = dict, list, tuple, Mapping  # The first three are much faster to check.


def exceeded_limit(value: object) -> str | None:
    """Return a message for the limit that `value` exceeds, or None if it is within all of them."""
    return measured(value)[1]


def measured(value: object) -> tuple[int, str | None]:
    """Return the number of characters and values in `value`, and what `exceeded_limit` does.

    The walk stops at the first limit, so a value that contains itself does no harm.
    """
    level = [value]
    characters = values = 0
    for _ in range(MAX_LEVELS + 1):
        next_level: list[object] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, _CONTAINERS):
                values += len(item)
                if values > MAX_VALUES:
                    return 0, TOO_MANY
                next_level += item if isinstance(item, list | tuple) else item.values()
        if characters > MAX_CHARACTERS:
            return 0, TOO_LONG
        if not next_level:
            return characters + values, None
        level = next_level
    return 0, TOO_DEEP
