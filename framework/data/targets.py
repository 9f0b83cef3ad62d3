"""What a row holds for its loss besides its tokens. An `Example` has one such record as its `targets`, or none."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Targets:
    """The base of these records. An objective may derive its own, and give it to the rows that it prepares."""


@dataclass(frozen=True)
class Feedback(Targets):
    """The targets of a row for KTO."""

    desirable: tuple[bool, ...]
    """Whether each answer is desirable."""


@dataclass(frozen=True)
class TextRelations(Targets):
    """The targets of a row to embed or to rerank, whose answers are single texts."""

    text_hashes: tuple[int, ...]
    """A hash of each text, or in a row to rerank of the query alone. Equal texts share it, whatever their prompts."""
    score: float | None = None
    """How similar a pair of texts is."""
    category: str | None = None
    """The class that a query and its positive belong to."""
