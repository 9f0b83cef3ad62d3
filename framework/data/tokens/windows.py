"""Tokenizes a long dialogue a few turns at a time, in time that grows with its length alone.

Each trained turn is rendered after its own prompt, so a dialogue costs the square of its turns. Most templates only
append to what they have written, and write a turn alike wherever it stands. Short windows of the dialogue then give
the same tokens, which is checked against the whole.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from framework.data.example import TokenSequence
from framework.data.layouts.dialogue import Dialogue

_TURNS_PER_WINDOW = 8
MIN_TURNS = 2 * _TURNS_PER_WINDOW
"""A dialogue with fewer trained turns gains nothing from windows."""


def windows(dialogue: Dialogue) -> Iterator[Dialogue]:
    """Yield dialogues that each have the opening of this one, and then a few of its trained turns.

    The first trained turn of each later window is the last one of the window before it.
    """
    messages = dialogue.messages
    indices = dialogue.trained_turns
    opening = messages[: next(index for index, message in enumerate(messages) if message["role"] == "assistant")]
    for first in range(0, len(indices) - 1, _TURNS_PER_WINDOW):
        end = indices[min(first + _TURNS_PER_WINDOW, len(indices) - 1)] + 1
        if first == 0:
            yield replace(dialogue, messages=messages[:end])
        else:
            yield replace(dialogue, messages=opening + messages[indices[first] : end], first_answer=0)


def joined(parts: Sequence[TokenSequence]) -> TokenSequence:
    """Return the parts, end to end, as one sequence."""
    ids = np.concatenate([part.input_ids for part in parts])
    trained = np.concatenate([part.trained for part in parts])
    weights = np.concatenate([part.trained if part.weights is None else part.weights for part in parts])
    return TokenSequence(ids, trained, None if (weights == trained).all() else weights.astype(np.float32))
