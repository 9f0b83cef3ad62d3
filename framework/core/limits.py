"""Limits on the size of what users bring. They lie far above real data, and keep a wrong file from taking hours.

docs/reference/limits.md lists them.
"""

import re
from collections.abc import Mapping

# Of a row, or of a config.
MAX_CHARACTERS = 2**24
MAX_LEVELS = 64
MAX_VALUES = 2**20
# Of a row as it is stored, before its characters can be counted. None of them takes over four bytes.
MAX_ROW_BYTES = 4 * MAX_CHARACTERS
# Of a list in Python's spelling, outside its texts. Python's parser takes some hundred bytes for each character.
MAX_LITERAL_CHARACTERS = 2**18

# Of a file. Each oversized row takes a moment to refuse, and a small compressed file can hold any number of them.
MAX_OVERSIZED_ROWS = 8
MAX_BLANK_CHARACTERS = 2**20
MAX_EXPANSION = 500
FREE_EXPANSION_BYTES = 2**28
MAX_SHEET_ROWS = 2**20
MAX_COLUMNS = 2**14

# Of an image.
MAX_IMAGE_BYTES = 2**28
MAX_IMAGE_PIXELS = 80_000_000

# Of a shell script. The characters are counted after its variables are filled in.
MAX_SCRIPT_CHARACTERS = 2**20
MAX_SCRIPT_WORDS = 2**14
MAX_SCRIPT_VARIABLES = 2**8
MAX_WORD_CHARACTERS = 2**16

TOO_BLANK = f"it has over {MAX_BLANK_CHARACTERS:,} blank lines or spaces in a row, which is the limit. Remove them."
TOO_LONG = f"it has over {MAX_CHARACTERS:,} characters, which is the limit. Split it."
TOO_MANY = f"it has over {MAX_VALUES:,} values, which is the limit. Split it."
TOO_DEEP = f"it is nested over {MAX_LEVELS} levels deep, which is the limit. Simplify it."
TOO_MANY_LINES = f"it has over {MAX_VALUES:,} lines, which is the limit. Split it."
TOO_COMPRESSED = (
    f"it expands to over {FREE_EXPANSION_BYTES // 2**20} MiB, and to over {MAX_EXPANSION} times its size, which is "
    "the limit."
)
# The closing quote is optional, so that no part of a text is scanned twice.
_QUOTED = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?""", re.DOTALL)
_CONTAINERS = dict, list, tuple, Mapping  # The first three are much faster to check.


def exceeded_limit(value: object) -> str | None:
    """Return a message for the limit that `value` exceeds, or None if it is within all of them."""
    return measured(value)[1]


def measured(value: object) -> tuple[int, str | None]:
    """Return the number of characters, bytes and values in `value`, and what `exceeded_limit` does.

    The walk stops at the first limit, so a value that contains itself does no harm.
    """
    level = [value]
    characters = values = stored_bytes = 0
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
            elif isinstance(item, bytes):
                stored_bytes += len(item)
        if characters > MAX_CHARACTERS:
            return 0, TOO_LONG
        if not next_level:
            return characters + values + stored_bytes, None
        level = next_level
    return 0, TOO_DEEP


def expands_too_much(stored: int, expanded: int) -> bool:
    """Return whether `stored` bytes of a file that hold `expanded` bytes are past the limit `TOO_COMPRESSED`."""
    return expanded > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored)


def spells_too_many_values(text: str) -> bool:
    """Return whether JSON, or the start of some, is past `MAX_VALUES`. Parsing it to find out can take gigabytes."""
    if len(text) <= MAX_VALUES or not _has_too_many_marks(text):
        return False
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    if unescaped.count('"') > 4 * MAX_VALUES:  # A value has a key and a text at most.
        return True
    return _has_too_many_marks("".join(unescaped.split('"')[::2]))


def _has_too_many_marks(syntax: str) -> bool:
    return max(syntax.count(","), syntax.count("[") + syntax.count("{") - 1) > MAX_VALUES


def is_small_literal(text: str) -> bool:
    """Return whether `ast.literal_eval` can parse `text` within `MAX_LITERAL_CHARACTERS`."""
    limit = MAX_LITERAL_CHARACTERS
    return len(text) <= limit or len(_QUOTED.sub("_", text, count=limit)) <= limit
