"""Finds the chosen and the rejected answer in rows that have no field for each: Gemini's, Bedrock's and TRL's texts."""

import os
import re
from collections.abc import Mapping
from typing import Any

from framework.data.layouts.accounting import note_unused
from framework.data.layouts.values import RowError, is_filled, read_cell, truth_of

_LABELS = {"preferred": True, "non-preferred": False}
# A letter or a digit of a script that puts spaces between its words.
_IN_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]")


def has_candidates(messages: object) -> bool:
    """Return whether a chat ends with Bedrock's message of several candidate answers."""
    items = read_cell(messages)
    last = items[-1] if isinstance(items, list) and items else None
    return isinstance(last, Mapping) and is_filled(last.get("candidates"))


def read_candidates(value: object, name: str) -> tuple[list[Any], list[Mapping[str, Any]]]:
    """Split a chat that `has_candidates` into the prompt's messages, and the chosen and the rejected message."""
    messages = read_cell(value)
    assert isinstance(messages, list)
    *prompt, last = messages
    note_unused(last, f"{name}[]", ("role", "candidates"), is_answer=True)
    candidates = _objects(last["candidates"])
    verdicts = [_LABELS.get(str(one.get("preferenceLabel")).lower().replace("_", "-")) for one in candidates]
    if not prompt or verdicts not in ([True, False], [False, True]):
        raise RowError(
            f"field '{name}' should hold a prompt and then two 'candidates', of which one has the 'preferenceLabel' "
            "'preferred' and the other 'non-preferred'."
        )
    answers: list[Mapping[str, Any]] = [
        {"role": last.get("role") or "assistant"} | {key: one[key] for key in one if key != "preferenceLabel"}
        for one in candidates
    ]
    return prompt, answers if verdicts[0] else answers[::-1]


def read_completions(value: object, name: str) -> list[Mapping[str, Any]]:
    """Return the chosen and the rejected message of Gemini's scored completions."""
    completions = _objects(read_cell(value))
    verdicts = [truth_of(one.get("score")) for one in completions]
    answers = _objects([one.get("completion") for one in completions])
    if verdicts not in ([True, False], [False, True]) or not answers:
        raise RowError(
            f"field '{name}' should hold two objects, each with a message in 'completion' and a 'score': 1 for the "
            "preferred one and 0 for the other."
        )
    for one in completions:
        note_unused(one, f"{name}[]", ("score", "completion"), is_answer=True)
    answers = [{**answer, "role": answer.get("role") or "model"} for answer in answers]
    return answers if verdicts[0] else answers[::-1]


def _objects(value: object) -> list[Mapping[str, Any]]:
    """Return a list of objects as it is, and an empty list for any other value."""
    return value if isinstance(value, list) and all(isinstance(item, Mapping) for item in value) else []


def shared_beginning(chosen: str, rejected: str) -> str:
    """Return the prompt of two whole texts: the words that both begin with. Each keeps some text after it.

    A space goes with the word after it, as it does in tokens.
    """
    end = len(os.path.commonprefix([chosen.rstrip()[:-1], rejected.rstrip()[:-1]]))  # noqa: RUF071
    if any(_IN_WORD.match(text, end) for text in (chosen, rejected)):
        while end > 0 and _IN_WORD.match(chosen, end - 1):
            end -= 1
    return chosen[:end].rstrip(" ")
