"""Shortens long rows as other trainers do, for `preprocessor.overflow: truncate_start` and `truncate_both`."""

from collections.abc import Callable

import numpy as np

from framework.data.example import TokenSequence

Answers = list[list[TokenSequence]]


def cut_starts(answers: Answers, max_length: int) -> Answers:
    """Keep the last `max_length` tokens of each sequence."""
    return [[_kept(one, np.arange(len(one))[-max_length:]) for one in answer] for answer in answers]


def cut_both(answers: Answers, max_length: int) -> Answers:
    """Cut the ends off a turn's prompt and its answer, in the first turn that does not fit. Later turns are dropped.

    The answers of a pair keep the same prompt, whose length the longer answer decides.
    """
    if len(answers) == 1:
        return [[_cut_turns(one, max_length) for one in answers[0]]]
    lasts = [answer[-1] for answer in answers]
    longest_answer = max(len(one) - one.last_answer for one in lasts)
    prompt, answer = _lengths_within(min(one.last_answer for one in lasts), longest_answer, max_length)
    return [[_kept(one, np.r_[:prompt, one.last_answer : min(len(one), one.last_answer + answer)])] for one in lasts]


CUTS: dict[str, Callable[[Answers, int], Answers]] = {"truncate_start": cut_starts, "truncate_both": cut_both}


def _cut_turns(sequence: TokenSequence, room: int) -> TokenSequence:
    edges = np.flatnonzero(np.diff(sequence.trained, prepend=False, append=False))
    kept: list[int] = []
    turn_start = 0
    for answer_start, answer_end in zip(edges[::2], edges[1::2], strict=True):
        prompt, answer = _lengths_within(answer_start - turn_start, answer_end - answer_start, room - len(kept))
        if not answer:
            break
        kept += [*range(turn_start, turn_start + prompt), *range(answer_start, answer_start + answer)]
        turn_start = answer_end
    return _kept(sequence, np.array(kept, int))


def _lengths_within(prompt: int, answer: int, room: int) -> tuple[int, int]:
    """A part that takes less than half of the room stays whole. Otherwise each keeps the same share of its length."""
    if 2 * answer >= room:
        answer = min(answer, room - prompt if 2 * prompt < room else int(room * (answer / (prompt + answer))))
    return min(prompt, room - answer), answer


def _kept(sequence: TokenSequence, indices: np.ndarray) -> TokenSequence:
    """Return the tokens at `indices`. Raise ValueError if that takes any part of an image from a label that stays."""
    kept = sequence[indices]
    kept.trained[:1] = False  # Nothing predicts the first token.
    if sequence.images and kept.trained.any() and kept.images != sequence[: indices[kept.trained][-1]].images:
        raise ValueError("an image would be lost")
    return kept
