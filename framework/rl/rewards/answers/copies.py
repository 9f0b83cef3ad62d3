"""Tells when an answer only repeats an expression of the question, which has the solution's value all along."""

import math
import re

from framework.rl.rewards.answers.comparison import Question, is_plain_number
from framework.rl.rewards.answers.terms import math_terms

_FRACTION = re.compile(r"\\frac ?(\{(?:[^{}]|\{[^{}]*+\})*+\}|\w) ?(\{(?:[^{}]|\{[^{}]*+\})*+\}|\w)")
_LAYOUT = re.compile(r"\\(?:times|cdot)|\.0++(?!\d)|\.\Z|[\s{}()*+,%$?\\]")


def is_copied(answer: str, solution: str, question: Question) -> bool:
    """Return whether an answer's term, or the end of its chain, is written as in the question and not as the solution.

    A problem may give a number that happens to be its answer. So a number is a copy only if the question has no
    other, or if it is a fraction that can be reduced.
    """
    asked = [term.text for term in math_terms(question.text)]
    forms = {_form(side) for text in asked for side in (text, *text.split("="))}
    result = answer.rpartition("=")[2].strip()
    if _form(result) == _form(solution.rpartition("=")[2]):
        return False
    if is_plain_number(result) and len(asked) > 1 and not _can_be_reduced(result):
        return False
    return _form(answer) in forms or _form(result) in forms


def _bare(text: str) -> str:
    return _LAYOUT.sub("", _FRACTION.sub(r"\1/\2", text.strip()).replace("\\div", "/"))


def _form(text: str) -> str:
    """Return what stays of an expression however it is typeset, and in whatever order its terms are."""
    if is_plain_number(text.strip()):
        return re.sub(r"(\.\d*[1-9])0+\Z", r"\1", _bare(text))
    return "".join(sorted(_bare(text))) if re.search(r"[^\d\s.,$\\]", text) else _bare(text)


def _can_be_reduced(number: str) -> bool:
    fraction = re.fullmatch(r"-?(\d+)/(\d+)", _bare(number))
    return fraction is not None and math.gcd(*map(int, fraction.groups())) > 1
