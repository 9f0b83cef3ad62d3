"""A tokenized row, and the token sequences that it is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from framework.data.images.picture import PlacedImage, content_keys, images_kept
from framework.data.targets import Targets
from framework.ops import Tokens, TokenTree, content_bytes

IGNORED = -100
T = TypeVar("T", bound=Targets)


class RowFlag(IntFlag):
    """Properties of a row that are noticed while it is tokenized. Most of them lead to a warning.

    Attributes:
        TIE: The chosen and the rejected answer are the same.
        TYPED_MARKER: A text contains one of the chat template's turn markers, which is kept as text.
        LOST_REASONING: A message has reasoning that the chat template does not render.
        SYMMETRIC: The texts to embed are of one kind, rather than a query and its documents.
        LOST_TEXT: The chat template leaves out text of the prompt, or text beside a call.
        UNKNOWN_TOKENS: Much of the text has become the tokenizer's unknown token.
        DOCUMENT: The row is running text, which may be split.
        UNMEASURED: Only as much of the row was tokenized as shows that it is too long.
        CONTINUES_ROW: It comes from the row of the example before it, as a document's next part or a query's next
            positive does.
        WEIGHTED_TOKENS: Some labels have a weight other than 1.
        SAMPLED: The model has written the answer. Such examples of one `row` share its prompt, and so are best kept
            together.
        OPEN_PROMPT: An environment may add to the prompt, so rows with one prompt can still be different tasks.
        IMAGES: It has images.
        LONE_IMAGE_MARK: It marks the place of an image, and has none.
    """

    NONE = 0
    TRUNCATED = 1
    TIE = 2
    TYPED_MARKER = 4
    LOST_REASONING = 8
    SYMMETRIC = 32
    LOST_TEXT = 64
    UNKNOWN_TOKENS = 128
    DOCUMENT = 256
    UNMEASURED = 512
    CONTINUES_ROW = 1024
    WEIGHTED_TOKENS = 2048
    SAMPLED = 4096
    OPEN_PROMPT = 8192
    IMAGES = 16384
    LONE_IMAGE_MARK = 32768


@dataclass(frozen=True)
class TokenSequence:
    """The tokens of one model input, and which of them count towards the loss.

    Attributes:
        input_ids: The token ids, of shape [length].
        trained: A mask of shape [length] for the tokens that are labels or, in a text to embed, are pooled. The first
            token is never a label, because nothing predicts it.
        weights: The factor on each token's loss, of shape [length], or None if it is 1 for every label.
        images: The images whose placeholders are among the tokens, in their order.
    """

    input_ids: Tokens
    trained: NDArray[np.bool_]
    weights: NDArray[np.float32] | None = None
    images: tuple[PlacedImage, ...] = ()

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def content_keys(self) -> Tokens:
        """What each token stands for, of shape [length]. For text, that is its id.

        Whatever shares work between sequences or remembers one compares these keys, and never `input_ids`.
        """
        return content_keys(self.input_ids, self.images) if self.images else self.input_ids

    @property
    def content(self) -> bytes:
        """The `content_keys` as one value that can be hashed and sorted."""
        return content_bytes(self.content_keys)

    @property
    def labels(self) -> Tokens:
        """The token ids, of shape [length], with -100 where a token is not trained. They are not shifted."""
        return np.where(self.trained, self.input_ids, IGNORED)

    def __getitem__(self, tokens: slice | np.ndarray) -> "TokenSequence":
        """Return some of the tokens. Raise ValueError if they hold a part of an image, and not all of it."""
        weights = None if self.weights is None else self.weights[tokens]
        images = images_kept(self.input_ids, self.images, tokens)
        return TokenSequence(self.input_ids[tokens], self.trained[tokens], weights, images)

    @property
    def last_answer(self) -> int:
        """The index at which the last span of labels begins. A prompt without an answer gives its length."""
        starts = np.flatnonzero(self.trained[1:] & ~self.trained[:-1])
        return int(starts[-1]) + 1 if len(starts) else len(self)

    @property
    def label_count(self) -> int:
        """The number of trained tokens."""
        return int(np.count_nonzero(self.trained))

    @property
    def label_weights(self) -> NDArray[np.float32]:
        """The weight of each label, of shape [labels]."""
        return np.ones(self.label_count, np.float32) if self.weights is None else self.weights[self.trained]

    @property
    def label_weight(self) -> float:
        """The sum of `label_weights`."""
        return self.label_count if self.weights is None else float(self.label_weights.sum(dtype=np.float64))


@dataclass(frozen=True)
class Example:
    """One tokenized row of a data set. Batches and objectives work on examples, and `Rows` is a sequence of them.

    Before it is tokenized, the record in the file is a `Row`. One of those may give several examples, or none.

    Attributes:
        row: The row's number in its data set, counted from 1 with dropped rows included.
        place: Where the row stands in its file, such as "train.jsonl, line 7".
        answers: The sequences of each answer. SFT has one answer, and DPO has the chosen and the rejected one. In a row
            to embed, each text is an answer: the query, its positive, and any negatives.
        has_gold_answer: Whether generation can be compared with the first answer: that follows a prompt, and is not
            undesirable.
        targets: What the loss needs besides the tokens, such as KTO's `Feedback`.
        remarks: What was noticed about the row while it was tokenized.
        extras: The JSON values of the fields in `RowParser.extra_fields`, such as the columns that a reward function
            reads.
        weight: The factor on the row's loss. A row of weight 2 counts as that row twice in its step.
        columns: All fields of a validation row, as JSON values. Like `prompt`, it is kept only if evaluation groups
            rows, or has a reward or a metric of the user's own.
        prompt: What comes before a validation row's last answer: a text, or a list of messages.
    """

    row: int
    place: str
    answers: list[list[TokenSequence]]
    has_gold_answer: bool = True
    targets: Targets | None = None
    remarks: RowFlag = RowFlag.NONE
    extras: Mapping[str, Any] = field(default_factory=dict)
    weight: float = 1.0
    columns: Mapping[str, Any] = field(default_factory=dict)
    prompt: str | list[dict[str, Any]] | None = None

    def targets_of(self, kind: type[T]) -> T:
        """Return `targets`, which must be a record of this kind."""
        assert isinstance(self.targets, kind), f"{self.place} has no {kind.__name__}"
        return self.targets

    @property
    def sequences(self) -> list[TokenSequence]:
        """The sequences of all answers, in order."""
        return [sequence for answer in self.answers for sequence in answer]

    @property
    def images(self) -> tuple[PlacedImage, ...]:
        """The images of its first answer's last sequence, which has all that come before that answer."""
        return self.answers[0][-1].images

    @property
    def length(self) -> int:
        """The number of tokens in the longest sequence."""
        return max(map(len, self.sequences))

    @cached_property
    def tokens(self) -> int:
        """The number of tokens in the row's prefix tree, where a shared prefix counts once."""
        return tree_size(self.sequences)


def tree_size(sequences: Sequence[TokenSequence]) -> int:
    """Return the number of tokens in the token tree of these sequences."""
    if len(sequences) == 1:
        return len(sequences[0])
    return len(TokenTree([sequence.content_keys for sequence in sequences]))
