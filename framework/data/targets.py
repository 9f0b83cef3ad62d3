"""What a row holds for its loss besides its tokens. An `Example` has one such record as its `targets`, or none."""

import hashlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Targets:
    """The base of these records. An objective may derive its own, and give it to the rows that it prepares."""


@dataclass(frozen=True)
class Feedback(Targets):
    """The targets of a row for KTO.

    Attributes:
        desirable: Whether each answer is desirable.
    """

    desirable: tuple[bool, ...]


@dataclass(frozen=True)
class TextRelations(Targets):
    """The targets of a row to embed or to rerank, whose answers are single texts.

    Attributes:
        text_hashes: A hash of each text, or in a row to rerank of the query alone. Equal texts share it, whatever their
            prompts.
        score: How similar a pair of texts is.
        category: The class that a query and its positive belong to.
    """

    text_hashes: tuple[int, ...]
    score: float | None = None
    category: str | None = None


@dataclass(frozen=True)
class ClassLabels(Targets):
    """The targets of a row to classify.

    Attributes:
        names: Its labels as they are written, with numbers as text.
        is_list: Whether the row has a list of labels, and not just one.
        is_chat: Whether its input has gone through the chat template.
    """

    names: tuple[str, ...]
    is_list: bool = False
    is_chat: bool = False


def text_hash(content: bytes) -> int:
    """Return the entry of `TextRelations.text_hashes` for a text's bytes, or those of its tokens."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())
