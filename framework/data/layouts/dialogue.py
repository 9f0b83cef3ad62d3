"""What layouts read rows into. The functions that a layout needs for that can be imported from here too."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from framework.data.layouts.messages import Message, read_messages
from framework.data.layouts.tools import read_tools
from framework.data.layouts.values import (
    RowError,
    check_unicode,
    kind_of,
    read_cell,
    read_json,
    read_number,
    read_text,
    read_truth,
)

__all__ = [
    "Dialogue", "Document", "Message", "RowError", "Texts", "Verbatim", "check_unicode", "kind_of", "read_cell",
    "read_json", "read_messages", "read_number", "read_text", "read_tools", "read_truth",
]  # fmt: skip


@dataclass(frozen=True)
class Dialogue:
    """A conversation whose assistant turns are trained."""

    messages: list[Message]
    """All messages, the answer included. An assistant message's "weight" scales its loss, and 0 masks it."""
    first_answer: int = 0
    """The index of the first message that may be trained. Assistant turns before it belong to the prompt."""
    tools: list[Any] | None = None
    """The descriptions of the tools that the assistant may call, for the chat template."""
    template_options: Mapping[str, Any] = field(default_factory=dict)
    """The row's keyword arguments for the chat template."""
    from_text: bool = False
    """Whether the row gave plain text rather than messages, so that it can be trained without a chat template."""
    desirable: bool | None = None
    """Whether the answer is a good one, in rows for KTO."""
    needs_prompt: bool = True
    """Whether it is a mistake if no message before the first answer holds any text."""

    @property
    def trained_turns(self) -> list[int]:
        """The indices of the messages that are trained."""
        return [
            index
            for index, message in enumerate(self.messages)
            if index >= self.first_answer and message["role"] == "assistant" and message.get("weight", 1)
        ]


@dataclass(frozen=True)
class Document:
    """Text that takes no chat template, and is trained from start to end."""

    text: str


@dataclass(frozen=True)
class Verbatim:
    """Input that is trained exactly as given: it gets no chat template, and no start or end token."""

    parts: list[tuple[str | list[int], float]]
    """Each part's text or token ids, with the weight of its tokens. A weight of 0 masks them."""


@dataclass(frozen=True)
class Texts:
    """A row to embed: a query, its positive and any negatives; two texts with a score; or one text with a class."""

    texts: list[str]
    score: float | None = None
    """How similar the first two texts are."""
    category: str | None = None
    """The class of the text, or of the query and its positive."""
    symmetric: bool = False
    """Whether the texts are of one kind, and so take neither the query's prompt nor the document's."""
    more_positives: tuple[str, ...] = ()
    """Further positives of the query. Each makes a row of its own, with the same negatives."""
    labels: tuple[float, ...] | None = None
    """For a reranker, the graded relevance of each text after the query."""
