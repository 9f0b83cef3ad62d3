"""Limits on the size of a row or a config. They lie far above real data, and keep a wrong file from taking hours."""

from collections.abc import Mapping
from typing import Any

MAX_CHARACTERS = 2**24
MAX_LEVELS = 64
MAX_VALUES = 2**20
TOO_LONG = f"it has over {MAX_CHARACTERS:,} characters, which is the limit. Split it."
TOO_DEEP = f"it is nested over {MAX_LEVELS} levels deep, which is the limit. Simplify it."


def exceeded_limit(value: Any) -> str | None:
    """Return a message for the limit that `value` exceeds, or None if it is within all of them.

    The walk stops at the first limit, so a value that contains itself does no harm.
    """
    level, characters, values = [value], 0, 0
    for _ in range(MAX_LEVELS + 1):
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, list | tuple | Mapping):
                values += len(item)
                if values > MAX_VALUES:
                    return f"it has over {MAX_VALUES:,} values, which is the limit. Split it."
                next_level += item.values() if isinstance(item, Mapping) else item
        if characters > MAX_CHARACTERS:
            return TOO_LONG
        if not next_level:
            return None
        level = next_level
    return TOO_DEEP
