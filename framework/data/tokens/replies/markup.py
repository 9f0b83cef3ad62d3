"""Turns the text that a chat template writes around a reply's parts into patterns that find it again."""

import re
from collections.abc import Mapping

TAG = re.compile(r"<[^<>]{1,64}>|\[/?[A-Z_]{2,32}\]")
_PIECE = re.compile(rf"{TAG.pattern}|\w+|\S")


def pieces(text: str) -> list[str]:
    """Cut markup into its tags, words and other characters, without the whitespace between them."""
    return _PIECE.findall(text)


def loosely(text: str, variables: Mapping[str, str] | None = None) -> str:
    """Return a pattern for `text` with any whitespace before each of its pieces.

    Args:
        text: The markup.
        variables: A pattern for each word of it that differs from reply to reply.
    """
    pattern = "".join(rf"\s*+{re.escape(piece)}" for piece in pieces(text))
    for word, replacement in (variables or {}).items():
        pattern = pattern.replace(word, replacement)
    return pattern


def exactly_from_start(text: str) -> str:
    """Return the pattern of `loosely` without whitespace at its start, which a search would try at every space."""
    return loosely(text).removeprefix(r"\s*+")


def with_optional_end(text: str) -> str:
    """Return a pattern for `text` up to its first tag, and as much of the rest as follows."""
    first = TAG.search(text)
    required = first.end() if first else len(text)
    rest = ""
    for piece in reversed(pieces(text[required:])):
        rest = f"(?:{loosely(piece)}{rest})?"
    return loosely(text[:required]) + rest


def from_last_tag(text: str) -> str:
    """Return the end of `text` that begins with its last tag, or all of it if it has none."""
    return text[max((tag.start() for tag in TAG.finditer(text)), default=0) :]
