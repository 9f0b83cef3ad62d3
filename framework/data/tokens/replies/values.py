"""Reads the values of a call's arguments. Nothing here runs a model's text."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NoReturn

_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_SPACE = re.compile(r"\s*")
_KEY = re.compile(r"[^\s:=,(){}\[\]]+")
_WORD = re.compile(r"[\w.+-]+")
_STRING = re.compile(r"""'((?:[^'\\]|\\.)*+)'|"((?:[^"\\]|\\.)*+)\"""", re.DOTALL)
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\["\\/bfnrt]|\\(')""")
_CLOSERS = {"{": "}", "(": ")", "[": "]"}
_TYPES: dict[str, type | tuple[type, ...]] = {
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "array": list,
    "object": dict,
    "null": type(None),
}


class Cursor:
    """A place in a text, from which markup and values are read. What does not fit raises `ValueError`.

    Args:
        text: The text.
        position: The index of the next character.
        quote: What the template writes on both sides of a string, if that is no quotation mark.
    """

    def __init__(self, text: str, position: int = 0, quote: str = "") -> None:
        self.text = text
        self.position = position
        self._quote = quote

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Move past `pattern` if it comes next."""
        found = pattern.match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def expect(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        """Move past `pattern`, which the error calls `what`."""
        return self.take(pattern) or self.fail(what)

    def fail(self, what: str) -> NoReturn:
        """Raise the error that `what` should have come next."""
        following = self.text[self.position : self.position + 40].strip()
        raise ValueError(f"expected {what}, and got {repr(following) if following else 'the end of the reply'}")

    def until(self, closer: str) -> str:
        """Return the text up to `closer`, and move past that."""
        end = self.text.find(closer, self.position)
        if end < 0:
            raise ValueError(f"{closer} is missing after a value")
        value = self.text[self.position : end]
        self.position = end + len(closer)
        return value

    def json(self) -> object:
        """Read a value in JSON."""
        self.take(_SPACE)
        try:
            value, self.position = json.JSONDecoder().raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
        return value

    def literal(self) -> object:
        """Read a value in JSON or as Python spells it. Keys may be bare, and `(a=1)` is an object."""
        self.take(_SPACE)
        if (string := self._string()) is not None:
            return string
        if self._skips("["):
            return [self.literal() for _ in self._items("]")]
        for opener in "{(":
            if self._skips(opener):
                return dict(self._pair() for _ in self._items(_CLOSERS[opener]))
        word = _WORD.match(self.text, self.position)
        if word and word[0] in _CONSTANTS:
            self.position = word.end()
            return _CONSTANTS[word[0]]
        return self.json() if word and not word[0][0].isalpha() else self.fail("a value")

    def _string(self) -> str | None:
        if self._quote and self._skips(self._quote):
            return self.until(self._quote)
        found = self.take(_STRING)
        return found and _ESCAPE.sub(lambda one: one[1] or json.loads(f'"{one[0]}"'), found[1] or found[2] or "")

    def _pair(self) -> tuple[str, object]:
        self.take(_SPACE)
        key = self._string()
        if key is None:
            key = self.expect(_KEY, "an argument's name")[0]
        if not (self._skips(":") or self._skips("=")):
            self.fail(f"the value of {key[:40]!r}")
        return key, self.literal()

    def _items(self, closer: str) -> Iterator[None]:
        """Yield before each item, and move past the commas and the closer."""
        while not self._skips(closer):
            yield
            if not self._skips(","):
                if not self._skips(closer):
                    self.fail(f"',' or '{closer}'")
                return

    def _skips(self, literal: str) -> bool:
        self.take(_SPACE)
        is_next = self.text.startswith(literal, self.position)
        self.position += len(literal) * is_next
        return is_next


def declared_types(schema: object) -> set[str]:
    """Return the names of the types that a JSON Schema allows, which are none if it does not say."""
    if not isinstance(schema, Mapping):
        return set()
    declared = schema.get("type")
    types = {name.lower() for name in (declared if isinstance(declared, list) else [declared]) if isinstance(name, str)}
    for choice in [*(schema.get("anyOf") or ()), *(schema.get("oneOf") or ())]:
        types |= declared_types(choice)
    if not types and any(isinstance(choice, str) for choice in schema.get("enum") or ()):
        types = {"string"}
    return types | {"null"} if types and schema.get("nullable") else types


def typed(text: str, types: set[str]) -> object:
    """Return the value that `text` spells if that has one of `types`, or if there are none. Else return the text."""
    with suppress(RecursionError, ValueError):
        cursor = Cursor(text.strip())
        value = cursor.literal()
        if cursor.position < len(cursor.text) or isinstance(value, str):
            return text
        if isinstance(value, float) and not math.isfinite(value):
            return text
        if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
            return int(value)
        fitting = {name for name in types & _TYPES.keys() if isinstance(value, _TYPES[name])}
        if not types or (fitting & {"boolean"} if isinstance(value, bool) else fitting):
            return value
    return text
