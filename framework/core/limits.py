"""How large a row or a config may be. Both limits lie far above real data, and keep a wrong file from taking hours."""

from collections.abc import Mapping
from typing import Any

MAX_CHARACTERS = 2**24
MAX_LEVELS = 64
MAX_VALUES = 2**20
TOO_LONG = f"it has over {MAX_CHARACTERS:,} characters, which is the limit. Split it."
TOO_DEEP = f"it is nested over {MAX_LEVELS} levels deep, which is the limit. Simplify it."


def exceeded_limit(value: Any) -> str | None:
    """Which limit `value` is past. It gives up early, so a value that holds itself does no harm."""
    level, characters, values = [value], 0, 0
    for _ in range(MAX_LEVELS + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                characters += len(item)
            elif isinstance(item, list | tuple | Mapping):
                values += len(item)
                if values > MAX_VALUES:
                    return f"it has over {MAX_VALUES:,} values, which is the limit. Split it."
                below += item.values() if isinstance(item, Mapping) else item
        if characters > MAX_CHARACTERS:
            return TOO_LONG
        if not below:
            return None
        level = below
    return TOO_DEEP
