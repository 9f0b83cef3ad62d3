"""KTO's rows: one answer each, and another row's answer for the KL estimate."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from framework.data.example import Example, TokenSequence
from framework.data.rows import Rows, group_together


def split_pairs(examples: Sequence[Example]) -> Rows:
    rows = Rows.of(examples)
    counts = rows.column("answers")
    whole = rows.picked(np.arange(len(rows)).repeat(counts))
    is_half, is_second = (counts > 1).repeat(counts), np.zeros(len(whole), bool)
    is_second[counts.cumsum()[counts > 1] - 1] = True

    def make(index: int) -> Example:
        row, side = whole[index], int(is_second[index])
        if not is_half[index]:
            return row
        desirable = row.desirable[side]
        place = f"{row.place} ({'chosen' if desirable else 'rejected'})"
        return replace(row, place=place, answers=[row.answers[side]], desirable=(desirable,), has_target=desirable)

    def column(name: str) -> np.ndarray:
        of = whole.column
        sides: dict[str, Callable[[], tuple[Any, Any]]] = {
            "answers": lambda: (1, 1),
            "length": lambda: (of("first_length"), of("last_length")),
            "tokens": lambda: (of("first_length"), of("last_length")),
            "labels": lambda: (of("first_labels"), of("labels") - of("first_labels")),
            "has_target": lambda: (True, False),
            "desirable": lambda: (1, 0),
            "content": lambda: (of("content"), ~of("content")),
        }
        if name not in sides:
            return of(name)
        first, second = sides[name]()
        return np.where(is_half, np.where(is_second, second, first), of(name))

    return Rows(len(whole), make, column)


def choose_partners(examples: Sequence[Example], seed: int) -> list[int]:
    """For each of two or more rows, the row whose answer it borrows. Each row lends once, and never to itself.

    The prompts differ too, unless more than half of the rows have the same one.
    """
    order = np.random.RandomState(seed).permutation(len(examples))
    # In a ring where rows with one prompt are neighbours, a step as long as the largest group leaves every group.
    ring, sizes = group_together(Rows.of(examples).column("prompt"), order)
    return np.roll(ring, -min(sizes.max(), len(ring) // 2))[ring.argsort()].tolist()


def borrow_answers(rows: Rows, partners: Sequence[int], max_length: int) -> Rows:
    """A borrowed answer is cut where it would take its new row past `max_length`."""

    def make(index: int) -> Example:
        row, lent = rows[index], rows[partners[index]].sequences[-1]
        return replace(row, borrowed=lent[lent.last_answer :][: max_length - len(_prompt(row))])

    return Rows(len(rows), make, rows.column)


def mismatched(example: Example) -> TokenSequence:
    """The row's prompt, followed by the answer that it borrowed."""
    assert example.borrowed is not None
    parts = _prompt(example), example.borrowed
    return TokenSequence(np.concatenate([p.input_ids for p in parts]), np.concatenate([p.trained for p in parts]))


def _prompt(example: Example) -> TokenSequence:
    first = example.sequences[0]
    return first[: int(first.trained.argmax())]
