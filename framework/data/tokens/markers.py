"""Keeps a turn marker that is typed inside a text from becoming the token with which the template builds turns.

Before a text goes through the template, the first character of each typed marker is swapped for one of private use.
The text keeps its length, and neither the template nor the tokenizer finds a marker in it. `Vocabulary` then tokenizes
each disguised marker as the ordinary characters that were typed.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_LAST_PLANE = 0x100000
_PLANE_SIZE = 0xFFFE


def pattern_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern with one group, which finds the longest of these texts. Without any it matches nothing."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


class Disguises:
    """The disguised forms of some markers.

    Attributes:
        originals: The typed text for each disguised form, also as a template may write it in JSON.
        pattern: Finds those forms.
    """

    def __init__(self, markers: Collection[str] = ()) -> None:
        self._forms = {marker: chr(_LAST_PLANE + ord(marker[0]) % _PLANE_SIZE) + marker[1:] for marker in markers}
        self._typed = pattern_of(markers)
        self.originals = {json.dumps(form)[1:-1]: json.dumps(marker)[1:-1] for marker, form in self._forms.items()}
        self.originals |= {form: marker for marker, form in self._forms.items()}
        self.pattern = pattern_of(self.originals)

    def is_typed_in(self, value: object) -> bool:
        """Return whether a text, or any text or key inside a JSON value, holds one of the markers."""
        if isinstance(value, str):
            return self._typed.search(value) is not None
        if isinstance(value, Mapping):
            return any(map(self.is_typed_in, value.values())) or any(map(self.is_typed_in, value))
        return isinstance(value, list) and any(map(self.is_typed_in, value))

    def applied(self, value: object) -> Any:
        """Return a text or a JSON value in which every marker is disguised."""
        if isinstance(value, str):
            return self._typed.sub(lambda found: self._forms[found[0]], value)
        if isinstance(value, Mapping):
            return {self.applied(key): self.applied(inner) for key, inner in value.items()}
        return list(map(self.applied, value)) if isinstance(value, list) else value

    def may_be_in(self, text: str) -> bool:
        """Return whether `text` has a disguised marker. Most texts are cleared without a search."""
        return (not text.isascii() or "\\udb" in text) and self.pattern.search(text) is not None
