"""The reward for an answer that is the solution's very text."""

import re

from framework.config import Name
from framework.rl.rewards.answers.numerals import are_equal, read_numbers
from framework.rl.rewards.answers.spelling import plain_characters, without_emphasis
from framework.rl.rewards.base import REWARDS
from framework.rl.rewards.form import compiled_pattern
from framework.rl.rewards.solution_reward import Scalar, SolutionReward

_WRAPPED = re.compile(r"\$?\\boxed\{(.*)\}\$?|<answer>(.*)</answer>", re.DOTALL)
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9]\d*+|[1-9]\d{0,2}(?:,\d{3})++))(?:\.0++)?")
_NUMERAL = re.compile(r"[-+\d.,' eE]++")
_FINAL_LINE = re.compile(r"\n#### ?([^\n]++)\Z")


@REWARDS.register_module(module_name="exact-match")
class ExactMatch(SolutionReward):
    """Gives 1 if the answer is the column `solution`, or one of a list of them, and otherwise 0.

    Emphasis, a box or a full stop around the answer makes no difference, nor do full-width forms or a script's digits.

    Args:
        pattern: A regular expression whose last match, or that match's first group, is the answer.
        ignore_case: Whether capitals make no difference.
    """

    def __init__(self, pattern: Name | None = None, ignore_case: bool = False) -> None:
        self.pattern = compiled_pattern(pattern) if pattern else None
        self.ignore_case = ignore_case

    def objection_to_scalar(self, solution: Scalar) -> str | None:
        text = str(solution)
        if "<think>" in text or "</think>" in text:
            return "has reasoning, which is no part of an answer"
        return None if plain_characters(text).strip() else "is empty"

    def is_right(self, answer: str, solution: Scalar, question: str) -> bool:
        if self.pattern:
            matches = list(self.pattern.finditer(answer))
            answer = matches[-1][min(1, self.pattern.groups)] or "" if matches else ""
        spellings = _spellings(answer)
        if not isinstance(solution, str | bool):  # A number has no spelling of its own.
            (expected,) = read_numbers(str(solution)) or [None]
            given = [number for text in filter(_NUMERAL.fullmatch, spellings) for number in read_numbers(text)]
            return str(solution) in spellings or any(expected and are_equal(number, expected) for number in given)
        text = plain_characters(str(solution)).strip()
        final_line = _FINAL_LINE.search(text)  # GSM8K's worked solutions end so.
        accepted = [text, final_line[1].rstrip("!.")] if final_line else [text]
        ignores_case = self.ignore_case or isinstance(solution, bool)
        keys = {_key(one, ignores_case) for one in accepted}
        return any(_key(one, ignores_case) in keys for one in spellings)


def _spellings(answer: str) -> list[str]:
    """Return the answer as it is, and with each of its wrappings taken off."""
    spellings = [plain_characters(answer).strip()]
    spellings.append(without_emphasis(spellings[-1])[0].strip())
    spellings.append(spellings[-1].removesuffix(".").removesuffix("。"))
    if wrapped := _WRAPPED.fullmatch(spellings[-1]):
        spellings.append((wrapped[1] or wrapped[2] or "").strip())
    return spellings


def _key(text: str, ignores_case: bool) -> str:
    """A table may write 2500 as 2500.0 or 2,500. Other texts, such as 007 and 3.10, may be names."""
    if number := _WHOLE_NUMBER.fullmatch(text):
        return number[1].replace(",", "")
    return text.casefold() if ignores_case else text
