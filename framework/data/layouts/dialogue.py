"""What layouts read rows into: dialogues, documents, verbatim input, and texts to embed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from framework.data.layouts.messages import Message

CHAT_FIELDS = "messages", "conversations", "conversation", "contents"


@dataclass(frozen=True)
class Dialogue:
    """A conversation whose assistant turns are trained.

    Attributes:
        messages: All messages, the answer included. An assistant message's "weight" scales its loss, and 0 masks it.
        first_answer: The index of the first message that may be trained. Assistant turns before it belong to the
            prompt.
        tools: The descriptions of the tools that the assistant may call, for the chat template.
        template_options: The row's keyword arguments for the chat template.
        from_text: Whether the row gave plain text rather than messages, so that it can be trained without a chat
            template.
        desirable: Whether the answer is a good one, in rows for KTO.
        needs_prompt: Whether it is a mistake if no message before the first answer holds any text.
        is_running_text: Whether the answer goes on from the prompt in one plain text, which takes no chat template.
        images: The image for each `<image>` in the messages that are not the assistant's, in any form that a row may
            give. Any further marks are text.
    """

    messages: list[Message]
    first_answer: int = 0
    tools: list[Any] | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    from_text: bool = False
    desirable: bool | None = None
    needs_prompt: bool = True
    is_running_text: bool = False
    images: Sequence[Any] = ()

    @property
    def trained_turns(self) -> list[int]:
        """The indices of the messages that are trained."""
        return [
            index
            for index, message in enumerate(self.messages)
            if index >= self.first_answer and message["role"] == "assistant" and message.get("weight", 1)
        ]


@dataclass(frozen=True)
class Prompt(Dialogue):
    """A conversation that the model is to answer.

    Attributes:
        prefill: The beginning of the assistant's next message, which the model continues. It is not among `messages`.
        is_open: Whether an environment may add to it.
        environment: The name of that environment, if the run has several.
    """

    prefill: Message | None = None
    is_open: bool = False
    environment: str | None = None

    @classmethod
    def of(cls, dialogue: Dialogue, prefill: Message | None = None) -> "Prompt":
        """Return the prompt that has this dialogue."""
        return cls(**{one.name: getattr(dialogue, one.name) for one in fields(Dialogue)}, prefill=prefill)


@dataclass(frozen=True)
class Document:
    """Text that takes no chat template, and is trained from start to end."""

    text: str


@dataclass(frozen=True)
class Verbatim:
    """Input that is trained exactly as given: it gets no chat template, and no start or end token.

    Attributes:
        parts: Each part's text or token ids, with the weight of its tokens. A weight of 0 masks them.
        starts: In a row of packed samples, the index of the first token of each but the first. None sees another.
    """

    parts: list[tuple[str | list[int], float]]
    starts: tuple[int, ...] = ()


Answer = Dialogue | Document | Verbatim


@dataclass(frozen=True)
class Texts:
    """A row to embed: a query, its positive and any negatives; two texts with a score; or one text with a class.

    Attributes:
        texts: The texts, in that order.
        score: How similar the first two texts are.
        category: The class of the text, or of the query and its positive.
        symmetric: Whether the texts are of one kind, and so take neither the query's prompt nor the document's.
        more_positives: Further positives of the query. Each makes a row of its own, with the same negatives.
        labels: For a reranker, the graded relevance of each text after the query.
        search: For a query of a corpus, its "id" and the "grades" of its relevant documents by their ids.
        document_id: For a row that is only a document of a corpus, its id.
    """

    texts: list[str]
    score: float | None = None
    category: str | None = None
    symmetric: bool = False
    more_positives: tuple[str, ...] = ()
    labels: tuple[float, ...] | None = None
    search: Mapping[str, Any] | None = None
    document_id: str | None = None
