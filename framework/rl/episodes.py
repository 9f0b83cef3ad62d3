"""The record of an episode: one completion of a row's prompt, over all its turns."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from framework.data import Example, RowFlag, TokenSequence
from framework.data.layouts.messages import Message
from framework.engine import Sample
from framework.ops import Tokens
from framework.rl.calling.outcomes import Outcome
from framework.rl.tools import Description

EVALUATION_STEP = 2**32 - 1
"""The step number that seeds evaluation. No training step uses it."""


class TurnKey(NamedTuple):
    """The key of a request in the feed of episodes: the row's number, and the sample and the turn, counted from 0."""

    row: int
    sample: int
    turn: int


@dataclass
class Episode:
    """One completion of a row's prompt.

    Attributes:
        row: The row.
        seed: The numbers from which its draws come. The last is its number among the row's samples.
        turns: For each turn, the prompt that the model was really given, and what it drew.
        group: The number of its group in the batch.
        prompt: The messages of the prompt, with any text that the environment's `reset` has added.
        tools: The tools that the prompt offers.
        messages: The assistant's messages, with what the tools and the environment answered between them.
        scored: The same messages as reward functions are given them.
        text: The last turn as it was written, with its reasoning.
        is_truncated: Whether a limit ended it, and not the model or the environment.
        lacks_turn: Whether a policy of given replies had no turn left for it.
        has_answer: Whether it has ended in time, and not in a call that cannot be read.
        calls: How many calls the model wrote, readable or not.
        failed_calls: How many of them got an error.
        own_reward: What the environment's `get_reward` gave.
        used: What it has called of the user's code, as messages name it.
        outcomes: How its calls of the user's code have ended.
        fault: What went wrong that was not the model's doing. Such an episode is neither scored nor trained.
        fault_source: The member of `used` that has failed.
    """

    row: Example
    seed: tuple[int, ...]
    turns: list[tuple[Tokens, Sample]] = field(default_factory=list)
    group: int = 0
    prompt: list[Message] = field(default_factory=list)
    tools: list[Description] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    scored: list[Message] = field(default_factory=list)
    text: str = ""
    is_truncated: bool = False
    lacks_turn: bool = False
    has_answer: bool = False
    calls: int = 0
    failed_calls: int = 0
    own_reward: float | None = None
    used: set[str] = field(default_factory=set)
    outcomes: list[Outcome] = field(default_factory=list)
    fault: str | None = None
    fault_source: str | None = None

    @property
    def tokens(self) -> list[int]:
        """The tokens that the model drew, in all turns."""
        return [token for _, sample in self.turns for token in sample.tokens]

    @property
    def dialogue(self) -> list[Message]:
        """All messages, from the prompt's first."""
        return [*self.prompt, *self.messages]

    @property
    def answer(self) -> str:
        """The text of the model's last turn, without its reasoning."""
        return next((one["content"] for one in reversed(self.messages) if one["role"] == "assistant"), "")

    def as_example(self) -> Example:
        """Return an example with a sequence for each turn, whose labels are the very tokens that were drawn."""
        sequences = []
        for prompt, sample in self.turns:
            ids = np.concatenate([prompt, np.array(sample.tokens, np.int32)])
            sequences.append(TokenSequence(ids, np.arange(len(ids)) >= len(prompt), images=self.row.images))
        return Example(self.row.row, self.row.place, [sequences], remarks=RowFlag.SAMPLED, weight=self.row.weight)
