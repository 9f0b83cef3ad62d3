"""Chooses a row's `solution`: the final answer with which reward functions compare a completion."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from framework.data.layouts.dialogue import CHAT_FIELDS
from framework.data.layouts.messages import read_messages
from framework.data.layouts.parser import Fields
from framework.data.layouts.unread import strings_in
from framework.data.layouts.values import as_list, first_filled, is_filled
from framework.data.readers.row import find_column

SOLUTION = "solution"
_FINAL_COLUMNS = (
    SOLUTION,
    "reward_model.ground_truth",
    "answer",
    "final_answer",
    "expected_answer",
    "ground_truth",
    "gold_answer",
    "correct_answer",
    "answerKey",
)
FINAL_FIELDS = tuple(name.partition(".")[0] for name in _FINAL_COLUMNS)
"""The fields in which a final answer is looked for."""
_REPLY_COLUMNS = "completion", "response", "output"
_PLACEHOLDERS = "", "n/a", "nan", "null"
# Scripts that put no spaces between words, of which two characters count as one.
_PIECE = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0eff\u3040-\u9fff]+")
_PIECES_OF_WORKING = 5
_PIECES_AROUND_ANSWER = 3


class Solution(NamedTuple):
    """What a row gives as its answer.

    Attributes:
        field: The field that holds it.
        value: The answer.
        replaces_working: Whether it is taken in place of a worked `solution`.
    """

    field: str
    value: object
    replaces_working: bool = False


def find_solution(fields: Fields, is_mapped: bool) -> Solution | None:
    """Return the row's final answer, or None if it has none. A `solution` that `is_mapped` in the config is taken."""
    if is_mapped and SOLUTION in fields:
        value = fields[SOLUTION]
        is_verls = isinstance(value, Mapping) and value.keys() == {"style", "ground_truth"}
        return Solution(SOLUTION, _targets(value["ground_truth"] if is_verls else value))
    finals = list(_solutions_in(fields, _FINAL_COLUMNS))
    if real := [one for one in finals if not _is_placeholder(one.value)]:
        first, *others = real
        final = next((one for one in others if _is_working(first.value, one.value)), None)
        return first if final is None else final._replace(replaces_working=first.field == SOLUTION)
    if fields.get(SOLUTION, "") is None:  # It says that no reward which needs one applies.
        return None
    if reply := next(_solutions_in(fields, _REPLY_COLUMNS), None):
        return reply._replace(value=last_content(reply.value))
    return last_answer(fields) or next(iter(finals), None)


def last_content(answer: object) -> object:
    """Return the text of the last message, if `answer` is a list of messages, and otherwise `answer` itself."""
    return answer[-1].get("content") if isinstance(answer, list) and isinstance(answer[-1], Mapping) else answer


def last_answer(fields: Fields) -> Solution | None:
    """Return the last message of the row's chat, if that is the assistant's."""
    if name := first_filled(fields, CHAT_FIELDS):
        last = read_messages(fields[name], name)[-1]
        return Solution(name, last["content"]) if last["role"] == "assistant" else None
    return None


def _solutions_in(fields: Fields, columns: tuple[str, ...]) -> Iterator[Solution]:
    for name in columns:
        if (found := find_column(fields, name)) and is_filled(found.value):
            is_verls = found.path[0] == "reward_model"
            yield Solution(str(found.path[0]), _targets(found.value) if is_verls else found.value)


def _targets(truth: object) -> object:
    """Return the right answers in Search-R1's `{"target": [...]}`, and any other value as it is."""
    is_wrapped = isinstance(truth, Mapping) and truth.keys() == {"target"} and isinstance(truth["target"], list)
    return truth["target"] if isinstance(truth, Mapping) and is_wrapped else truth


def _is_placeholder(value: object) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return isinstance(value, str) and value.strip().lower() in _PLACEHOLDERS


def _is_working(solution: object, answer: object) -> bool:
    """Return whether `solution` shows the way to `answer`, and is not only another spelling of it."""
    if isinstance(solution, Mapping):
        return False
    text = max((text for _, text in strings_in(solution)), key=len, default="")
    final = str(as_list(answer)[0]).strip()
    pieces = len(_PIECE.findall(text))
    is_derived = pieces >= _PIECES_OF_WORKING or "=" in text or (pieces >= _PIECES_AROUND_ANSWER and final in text)
    return is_derived and len(text.strip()) > len(final)
