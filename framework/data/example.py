"""A row as tokens."""

from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from framework.ops.tree import Tokens, TokenTree

IGNORED = -100


class RowFlag(IntFlag):
    """What is worth telling about a row."""

    NONE = 0
    TRUNCATED = 1
    TIE = 2
    TYPED_MARKER = 4
    LOST_REASONING = 8
    MARKED_BAD = 16
    SYMMETRIC = 32


@dataclass(frozen=True)
class TokenSequence:
    input_ids: Tokens
    trained: NDArray[np.bool_]
    """Which tokens are labels, or, in a text to embed, pooled. The first is never a label: nothing predicts it."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def labels(self) -> Tokens:
        return np.where(self.trained, self.input_ids, IGNORED)

    def __getitem__(self, tokens: slice) -> "TokenSequence":
        return TokenSequence(self.input_ids[tokens], self.trained[tokens])

    @property
    def last_answer(self) -> int:
        """Where the last run of labels begins."""
        return int(np.flatnonzero(self.trained[1:] & ~self.trained[:-1])[-1]) + 1

    @property
    def label_count(self) -> int:
        return int(np.count_nonzero(self.trained))


@dataclass(frozen=True)
class Example:
    row: int
    """Its number in its data set, from 1, dropped rows included."""
    place: str
    answers: list[list[TokenSequence]]
    """The sequences of each answer: one answer for SFT, the chosen and the rejected one for DPO.

    In a row to embed, each text is an answer: the query, its positive, and any negatives.
    """
    truncated: bool = False
    has_target: bool = True
    """Whether the first answer is one to generate: it follows a prompt, and is not undesirable."""
    desirable: tuple[bool, ...] = ()
    """The class of each answer, for KTO."""
    borrowed: TokenSequence | None = None
    """Another row's answer, for KTO's KL estimate."""
    score: float | None = None
    """How similar a pair of texts is."""
    category: str | None = None
    """The class of a query and its positive."""
    keys: tuple[int, ...] = ()
    """For each text to embed, a hash that equal texts share whatever their prompts."""
    remarks: RowFlag = RowFlag.NONE

    @property
    def sequences(self) -> list[TokenSequence]:
        return [sequence for answer in self.answers for sequence in answer]

    @property
    def length(self) -> int:
        return max(map(len, self.sequences))

    @cached_property
    def tokens(self) -> int:
        """How many it has as a tree."""
        own = [sequence.input_ids for sequence in self.sequences]
        return len(TokenTree(own) if len(own) > 1 else own[0])
