"""Shortens the prompts of a row and keeps its answers, for `preprocessor.overflow: truncate_prompt`."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from framework.data.example import TokenSequence
from framework.ops.tree import common_prefix

# A text keeps this many tokens, which include the role that the template writes before it.
_MIN_TOKENS_KEPT = 16


def cut_prompts(
    answers: list[list[TokenSequence]], max_length: int, markers: Collection[int]
) -> list[list[TokenSequence]] | None:
    """Cut the middle out of the longest texts of the prompt, or return None if the row cannot be made to fit so.

    Labels and `markers` all stay, and so the turns and the images do.
    Answers that share their prompt still share it afterwards.
    """
    lasts = [answer[-1] for answer in answers]
    shared = min(min(common_prefix(lasts[0].input_ids, last.input_ids), last.last_answer) for last in lasts)
    of_lasts = _removed(replace(lasts[0], images=())[:shared], max(map(len, lasts)) - max_length, markers)
    result = []
    for *earlier, last in answers:
        removed = [_removed(one[: one.last_answer], len(one) - max_length, markers) for one in earlier] + [of_lasts]
        cuts = [cut for cut in removed if cut is not None]
        if len(cuts) < len(removed):
            return None
        result.append(list(map(_without, [*earlier, last], cuts)))
    return result


def _removed(prompt: TokenSequence, excess: int, markers: Collection[int]) -> np.ndarray | None:
    """Return the indices of `excess` tokens to remove, or None if there are not enough."""
    if excess <= 0:
        return np.zeros(0, int)
    is_text = ~prompt.trained & ~np.isin(prompt.input_ids, list(markers))
    edges = np.flatnonzero(np.diff(is_text, prepend=False, append=False))
    starts = edges[::2]
    lengths = edges[1::2] - starts
    # Each token that may go has the length that its text has just before it goes. The longest texts give first.
    spare = np.maximum(lengths - _MIN_TOKENS_KEPT, 0)
    if spare.sum() < excess:
        return None
    texts = np.arange(len(lengths)).repeat(spare)
    lengths_then = lengths[texts] - (np.arange(len(texts)) - (spare.cumsum() - spare)[texts])
    counts = np.bincount(texts[np.argsort(-lengths_then, kind="stable")[:excess]], minlength=len(lengths))
    firsts = starts + (lengths - counts) // 2
    return np.concatenate([np.arange(first, first + count) for first, count in zip(firsts, counts, strict=True)])


def _without(sequence: TokenSequence, removed: np.ndarray) -> TokenSequence:
    return sequence[np.delete(np.arange(len(sequence)), removed)]
